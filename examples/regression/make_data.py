"""Writes a made-up table for each of three wind farms. Each has its own weather, and all have the same turbine."""

from pathlib import Path

import numpy as np

folder = Path(__file__).parent / "data"
folder.mkdir(exist_ok=True)
rng = np.random.default_rng(0)
for farm, usual_wind in {"coast": 10, "hill": 8, "valley": 5}.items():
    wind, celsius = usual_wind * rng.weibull(2, 1000), rng.normal(10, 8, 1000)
    megawatts = np.minimum(3, (wind / 8) ** 3 * 283 / (273 + celsius)) + rng.normal(0, 0.05, 1000)
    table = np.column_stack([wind, celsius, megawatts])
    np.savetxt(folder / f"{farm}.csv", table, "%.3f", ",", header="wind,celsius,megawatts", comments="")
