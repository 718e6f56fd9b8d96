"""The extreme learning machine: the model, its learner, and exact merging."""
