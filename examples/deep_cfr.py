"""A Deep CFR advantage network: an MLP 365-512-512-512-22.

actorbench advise --config deep_cfr --device sim:rtx3090
"""

import numpy as np
from torch import nn


def net(width: int = 512) -> tuple[nn.Module, np.ndarray]:
    module = nn.Sequential(
        *(nn.Linear(365, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()),
        *(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 22)),
    )
    return module, np.zeros(365, np.float32)
