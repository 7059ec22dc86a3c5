"""`--env tests.counting_env:Counting-v0` imports this, which registers it."""

import gymnasium

from tests.users_code import make_counting

gymnasium.register("Counting-v0", make_counting)
