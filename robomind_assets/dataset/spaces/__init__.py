"""What a model is given of a robot's state and action, and how its output becomes a command again.

`action_space`, `rotations` and `slots` need only NumPy, since they also run on the robot.
"""
