"""What `python -m benchmarks.tune_pyramid` learned."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Constants(NamedTuple):
    """The numbers in Pyramid's equations.

    Attributes:
        priors: By family, the log of each group's weight where every spread is 1.
        spread_power: A group's prior grows as its spread to this power.
        depth_power: And, for each quarter of depth, as the last stage's spread to this power.
        evidence_power: With many images, a group's weight is its prior times its separation to this power.
        doubt: Times `prior_strength`, the degrees of freedom at which that power is halved.
        least_lead, least_noise: Added to the two parts of a separation, which few images measure poorly.
        ridge, freedom_power, variance_power: The scatter is divided by `ridge` times these powers of its degrees of
            freedom and of the variance within classes.
        noise_allowance: How many times its expected noise is taken off the distance to a class's mean.
    """

    priors: Mapping[str, Any]
    spread_power: Any
    depth_power: Any
    evidence_power: Any
    doubt: Any
    least_lead: Any
    least_noise: Any
    ridge: Any
    freedom_power: Any
    variance_power: Any
    noise_allowance: Any


LEARNED = Constants(
    priors={
        "four stages": (1.16, 0.81, 0.24, 1.38, -0.64, -0.28, -1.11, -1.03, 0.4, -0.11, -0.24, -0.29),
        "tokens": (2.42, 1.22, -0.39, 0.78, 0.14, -0.57, -0.78, -0.32, -0.86, -1.43),
        "output": (1.0, 0.0, 0.0),
    },
    spread_power=0.486,
    depth_power=0.855,
    evidence_power=1.5,
    doubt=28.2,
    least_lead=0.071,
    least_noise=0.0118,
    ridge=0.135,
    freedom_power=0.366,
    variance_power=1.49,
    noise_allowance=1.17,
)
