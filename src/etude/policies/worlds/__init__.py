"""World models: given some frames and a chunk of actions, they imagine the frames that follow."""
