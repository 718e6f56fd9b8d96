"""Sites that dial in: one gRPC stream each, opened outward, over TLS. Needs the `grpc` extra."""

import os

os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC would print each failed handshake, beside our one message
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # a loader's workers never use it
