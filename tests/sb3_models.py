"""Small stable-baselines3 models that have really played, saved as policy.zip."""

from functools import partial

import numpy as np
import sb3_contrib
import stable_baselines3
import torch
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize, VecTransposeImage

from tests import users_envs
from tests.serving_in_process import ENVS

ALGORITHMS = {
    name: algorithm
    for library in (stable_baselines3, sb3_contrib)
    for name, algorithm in vars(library).items()
    if hasattr(algorithm, "policy_aliases")
}
ROOMS = {"box": "Mlp", "image": "Cnn", "dict": "MultiInput"}
_CHOOSING = ("A2C", "DQN", "QRDQN", "MaskablePPO")


def room_for(name, room):
    return f"{ENVS}:{room}_room{'_with_doors' if name == 'MaskablePPO' else ''}"


class Trained:
    def __init__(self, name, room, is_normalised=False, norm_obs=True, seed=0, **options):
        algorithm, self.name = ALGORITHMS[name], name
        is_small = not (is_normalised and norm_obs)  # or the network would saturate
        self.make_env = partial(
            users_envs.Room, room, name in _CHOOSING, name == "MaskablePPO", is_small
        )
        env, self.wrapper, self.model_args = DummyVecEnv([self.make_env]), None, {}
        network = {"net_arch": [8], "activation_fn": torch.nn.ELU}
        if room == "image":
            network |= {"features_extractor_class": NatureCNN}
            network |= {"features_extractor_kwargs": {"features_dim": 8}}
        if is_normalised:
            keys = ["position"] if room == "dict" else None
            env = VecTransposeImage(env) if room == "image" else env
            env = self.wrapper = VecNormalize(env, True, norm_obs, clip_obs=1.5, norm_obs_keys=keys)
            network |= {"normalize_images": False} if room == "image" else {}
            self.model_args = {"vecnormalize": "vecnormalize.pkl"}
        policy = ROOMS[room] + "Policy"
        if name == "RecurrentPPO":
            policy = ROOMS[room] + "LstmPolicy"
            network |= {"lstm_hidden_size": 6, "n_lstm_layers": 2}
        if issubclass(algorithm, stable_baselines3.common.off_policy_algorithm.OffPolicyAlgorithm):
            options |= {"buffer_size": 50}
            self.model_args = self.model_args or {"vecnormalize": False}
        elif name != "ARS":
            options |= {"n_steps": 16}
        self.model = algorithm(policy, env, policy_kwargs=network, seed=seed, **options).learn(16)
        # So little training leaves all actions alike.
        for weights in self.model.policy.parameters():
            if weights.dim() > 1:
                weights.data.normal_(std=1.5 / weights[0].numel() ** 0.5)
            else:
                weights.data.mul_(0.1)
        self.model.save("policy.zip")
        if self.wrapper:
            self.wrapper.save("vecnormalize.pkl")

    def predict(self, observation, env=None, memory=None, is_new=True, deterministic=True):
        if self.wrapper:
            is_image = np.ndim(observation) == 3
            observation = observation.transpose(2, 0, 1) if is_image else observation
            observation = self.wrapper.normalize_obs(observation)
        masks = {"action_masks": env.action_masks()} if self.name == "MaskablePPO" else {}
        return self.model.predict(observation, memory, np.array([is_new]), deterministic, **masks)

    def state(self, last, observation, env, is_new):
        if self.name == "MaskablePPO":
            return {"observation": observation, "action_masks": env.action_masks()}
        if self.name == "RecurrentPPO":
            return last | {"observation": observation, "episode_start": is_new}
        return observation
