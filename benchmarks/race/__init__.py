"""The race to DDP's loss, between two hosts on a slow link."""
