# Robots with two cameras and a prompt, which play chunks of 50 actions at 30 Hz. The device replays
# GR00T's published cost on an L40S; sim:pi05_l40s is shipped too.
model: ../examples/robots.py:policy
device: sim:gr00t_l40s
control_hz: 30
chunk: 50
observers: 1
in_flight: 32
transport: shm
