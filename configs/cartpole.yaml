# A real environment, stepped with the model's actions. Needs gymnasium.
env: CartPole-v1
nlayers: 2
width: 64
observers: 4
duration_s: 2
