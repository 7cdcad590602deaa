"""`ReplayBuffer` and `AgentBuffers`, and their saves."""
