"""When was a Tc-99m generator last eluted, and what did it hold this morning?"""

from pathlib import Path

import numpy as np

import invprob as ip
from invprob import decay

HERE = Path(__file__).parent
CHAIN = decay.Chain.from_csv(HERE / "chain.csv")
NOW = {"Mo-99": "100 ± 1 MBq", "Tc-99m": "80 ± 1 MBq"}


def results() -> tuple[dict[str, decay.ModelAge], decay.Inventory]:
    """Each generator's age in hours, and one generator's contents six hours ago."""
    samples = decay.read_samples(HERE / "measured.csv")
    ages = {name: decay.age(CHAIN, readings).to("h") for name, readings in samples.items()}
    return ages, decay.backward(CHAIN, NOW, "6 h")


def draw(ages: dict[str, decay.ModelAge]) -> None:
    import matplotlib.pyplot as plt

    hours = np.linspace(0, 60, 200)
    grown = decay.forward(CHAIN, {"Mo-99": "1 MBq"}, (hours, "h"))
    figure, ax = plt.subplots(figsize=(6.4, 3.6), layout="constrained")
    ax.plot(hours, grown["Tc-99m"] / grown["Mo-99"], color="black")
    for k, (name, [reading]) in enumerate(decay.read_samples(HERE / "measured.csv").items()):
        band = reading.value + 1.96 * reading.sigma * np.array([-1, 1])
        ax.axhspan(*band, color=f"C{k}", alpha=0.3, linewidth=0)
        ax.text(0.5, reading.value, f"{name}: {ages[name].status}" if k else name, va="center")
        span = [ages[name].lower, min(ages[name].upper, hours[-1])]
        ax.plot(span, [0.02, 0.02], color=f"C{k}", linewidth=6, solid_capstyle="butt")
    ax.set(xlabel="hours since elution (bars: 95% intervals)", xlim=(0, 60), ylim=(0, 1.2))
    ax.set_ylabel("Tc-99m / Mo-99 activity")
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(HERE / "tc99m.png", dpi=110)


if __name__ == "__main__":
    ages, earlier = results()
    for name, age in ages.items():
        print(f"{name}: {age.verdict()}")
    print(f"\n{earlier}\n")
    try:
        decay.backward(CHAIN, NOW, "24 h")
    except ip.ImpossibleError as refusal:
        print(refusal)
    draw(ages)
