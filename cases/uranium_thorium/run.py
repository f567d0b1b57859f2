"""Two cave carbonates, dated by the same call as the four-state example."""

import numpy as np
import pandas as pd

import invprob as ip

PER_YEAR = {"U-238": 1.55125e-10, "U-234": 2.8221e-06, "Th-230": 9.1705e-06}
SAMPLES = pd.DataFrame(
    {
        "delta U-234 (permil)": [214.9, 668.0],
        "Th-230/U-238 (activity)": [0.1226, 0.1269],
        "published age (y)": [11564, 8583],
        "published 2 sigma (y)": [474, 682],
    },
    index=["NER.C.1", "MUR.C.3"],
)


def ages() -> ip.Age:
    steps = {("U-238", "U-234"): PER_YEAR["U-238"], ("U-234", "Th-230"): PER_YEAR["U-234"]}
    chain = ip.Generator.from_rates(steps, loss={"Th-230": PER_YEAR["Th-230"]})
    activities = pd.DataFrame(
        {
            "U-238": 1.0,
            "U-234": 1 + SAMPLES["delta U-234 (permil)"] / 1000,
            "Th-230": SAMPLES["Th-230/U-238 (activity)"],
        }
    )
    return ip.age(chain, activities / pd.Series(PER_YEAR))


if __name__ == "__main__":
    found = ages()
    print(SAMPLES.assign(**{"age (y)": np.round(found.tau, 1), "empties": found.state}).T)
