# A recurrent policy on uint8 frames. Each worker carries its LSTM state and masks its actions.
model: ../examples/atari_lstm.py:net
worker: ../examples/atari_lstm.py:play
observers: 8
duration_s: 2
