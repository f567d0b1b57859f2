"""Model ages and back-decay. The expected values were computed with mpmath at 80 digits."""

import datetime
import math

import numpy as np
import pytest

import invprob as ip
from cases.sr90 import run as sr90
from cases.tc99m import run as tc99m
from invprob import decay

TWO_SIGMA = math.erf(math.sqrt(2))


def line(**half_lives):
    return decay.Chain(half_lives, zip(list(half_lives), list(half_lives)[1:], strict=False))


def test_thorium_in_uranium_with_its_budget():
    measured = {"Th-230/U-234": "1.5e-4 ± 7.5e-7 atoms"}
    found = decay.age(line(U234="245620 ± 130 y", Th230="75584 ± 55 y"), measured)
    assert found.age == pytest.approx(53.1621835374485, rel=1e-8)
    assert found.sigma == pytest.approx(0.267341333934619, rel=1e-5)
    assert found.budget == pytest.approx(
        {
            "Th-230/U-234": 0.265855778509715,
            "half-life of U-234": 0.0281441605664972,
            "half-life of Th-230": 9.43089462469709e-06,
        },
        rel=1e-3,
    )
    assert found.upper - found.lower == pytest.approx(2 * 1.959964 * 0.267341, rel=1e-3)
    older_data = decay.age(line(U234="245500 y", Th230="75380 y"), measured)
    assert older_data.age == pytest.approx(53.1362393558722, rel=1e-8)


def test_an_unmeasured_ancestor_is_absent_unless_set_free():
    chain = line(U238="4.468e9 y", U234="245620 y", Th230="75584 y")
    measured = {"Th-230/U-234": "1.5e-4 ± 7.5e-7 atoms"}
    found = decay.age(chain, measured)
    assert found.age == pytest.approx(53.1621835374485, rel=1e-8)
    assert "taken to be absent: U-238" in repr(found)
    assert decay.age(chain, measured, free="U-238").age == pytest.approx(106.335667069631, rel=1e-6)


def test_an_unmeasured_ancestor_that_would_matter_is_not_taken_as_absent():
    measured = {"Sr-90": None, "Y-90": f"{sr90.YTTRIUM} ± 2%", "Zr-90": f"{sr90.ZIRCONIUM} ± 0.3%"}
    for chain in (sr90.CHAIN, None):
        with pytest.raises(
            ip.InputError, match="Sr-90 was not measured, but may have been feeding"
        ):
            decay.age(chain, measured, unit="mol")
    oldest = decay.age(sr90.CHAIN, measured, unit="mol", free="Sr-90")
    assert oldest.age == pytest.approx(45.16, rel=1e-6)
    assert np.isnan(decay.backward(sr90.CHAIN, measured, "1 d", unit="mol").amounts).all()


def test_a_half_life_also_converts_activities():
    # Early on the activity ratio is t times the daughter's decay constant, whatever the parent's.
    chain = line(U234="245620 ± 2456 y", Th230="75584 ± 756 y")
    found = decay.age(chain, {"Th-230/U-234": "1e-4 ± 0 activity"})
    assert found.budget["half-life of Th-230"] == pytest.approx(found.age / 100, rel=1e-3)
    assert found.budget["half-life of U-234"] < found.age * 1e-6


@pytest.mark.parametrize(
    ("half_life", "initial", "expected"),
    [
        ("14.35 y", None, 29.1459600656078),
        ("14.35 y", {"Am-241/Pu-241": 0.01}, 28.9399235873881),
        ("14.325 y", None, 29.0943934416678),
    ],
)
def test_americium_in_plutonium(half_life, initial, expected):
    chain = decay.Chain({"Pu-241": half_life, "Am-241": "432.2 y"}, [("Pu241", "Am241", 0.99998)])
    found = decay.age(chain, {"Am-241/Pu-241": 3}, unit="atoms", initial=initial)
    assert found.age == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize("factor", [0.99, 1.01, 1 - 1e-15, 1 + 1e-15, 1.05, None])
def test_strontium_whatever_its_yttrium_reads(factor):
    measured = {"Sr-90": "1 ± 0.3%", "Zr-90": f"{sr90.ZIRCONIUM} ± 0.3%"}
    measured["Y-90"] = factor and f"{sr90.YTTRIUM * factor} ± 2%"
    found = decay.age(sr90.CHAIN, measured, unit="nmol", on="2024-06-01")
    assert found.age == pytest.approx(45.1599999943124, rel=1e-7)
    assert found.concordant
    assert found.date.date() == datetime.date(1979, 4, 4)


def test_the_strontium_case():
    report, table = sr90.results()
    assert report.age == pytest.approx(45.16, abs=0.001)
    assert [clock.status for clock in report.chronometers] == ["finite", "lower bound only"]
    literal = [365.25 * exact for exact, *_ in table.values()]
    np.testing.assert_allclose(literal, [17.749140659908, 52.2391064085498, 0], rtol=1e-5)
    np.testing.assert_allclose([tau for _, tau, *_ in table.values()], 45.16, atol=0.1)


def test_the_technetium_case():
    ages, earlier = tc99m.results()
    assert ages["A"].age == pytest.approx(6.96770472050461, rel=1e-8)
    assert ages["A"].date == datetime.datetime(2024, 3, 4, 7, 1, 56)
    assert (ages["B"].status, ages["B"].upper) == ("lower bound only", math.inf)
    assert ages["B"].age == pytest.approx(39.5396187952457, rel=1e-7)
    assert ages["C"].status == "inconsistent"
    assert math.isnan(ages["C"].age)
    np.testing.assert_allclose(earlier.amounts, [106.510215746814, 69.8058749435543], rtol=1e-12)
    cov = [[1.1344426058433, -0.957716390416638], [-0.957716390416638, 4.79471651543831]]
    np.testing.assert_allclose(earlier.cov, cov, rtol=1e-8)
    wide = decay.age(tc99m.CHAIN, {"Tc-99m/Mo-99": "0.95(2) Bq/Bq"}, level=TWO_SIGMA)
    assert wide.to("h").lower == pytest.approx(27.296858285004, rel=1e-5)


def test_back_decay_stops_at_the_age():
    with pytest.raises(ip.ImpossibleError, match=r"no Tc-99m 16\.848 h ago"):
        decay.backward(tc99m.CHAIN, tc99m.NOW, "24 h")
    formal = decay.backward(tc99m.CHAIN, tc99m.NOW, "24 h", signed=True)
    np.testing.assert_allclose(formal.amounts, [128.696002595253, -138.514131511583], rtol=1e-12)
    alone = decay.backward(tc99m.CHAIN, {"Mo-99": "100 MBq"}, "2024-03-03", on="2024-03-04")
    assert alone.amounts == pytest.approx([128.696002595253], rel=1e-12)
    assert decay.backward(tc99m.CHAIN, tc99m.NOW, "17 h")["Tc-99m"] == 0


def test_back_decay_through_a_daughter_in_equilibrium():
    then = decay.forward(sr90.CHAIN, {"Sr-90": "1 mol"}, "35 y")
    now = decay.forward(sr90.CHAIN, {"Sr-90": "1 mol"}, "45 y").amounts * [1, 0.99, 1]
    measured = {name: f"{x} ± 2% mol" for name, x in zip(then.nuclides, now, strict=True)}
    found = decay.backward(sr90.CHAIN, measured, "10 y")
    np.testing.assert_allclose(found.amounts, then.amounts, rtol=1e-11)
    # Yesterday's Y-90 cannot be known unless it was measured.
    del measured["Y-90"]
    assert np.isnan(decay.backward(sr90.CHAIN, measured, "1 d").amounts).tolist() == [0, 1, 1]


def test_back_decay_does_not_blow_up_a_daughter_that_has_all_but_forgotten():
    then, now = (decay.forward(None, {"Ra-226": "1 MBq"}, t) for t in ("5 y", "10 y"))
    errors = {"Ra-226": 1.0, "Pb-210": 1.0, "Po-210": 0.98}
    measured = {name: f"{now[name] * error} ± 2% MBq" for name, error in errors.items()}
    found = decay.backward(None, measured, "5 y")
    assert found["Po-210"] == pytest.approx(then["Po-210"], rel=1e-4)


def test_chronometers_that_disagree_are_not_averaged():
    lives = {"U234": "245500 y", "Th230": "75380 y", "U235": "7.04e8 y", "Th231": "25.52 h"}
    branches = [("U234", "Th230"), ("U235", "Th231"), ("Th231", "Pa231")]
    chain = decay.Chain(lives | {"Pa231": "32760 y"}, branches)
    measured = {"Th-230/U-234": "2.8e-5 ± 1% atoms", "Pa-231/U-235": "4e-8 ± 1% atoms"}
    found = decay.age(chain, measured)
    assert (found.status, found.concordant, math.isnan(found.age)) == ("discordant", False, True)
    ages = {clock.daughter: clock.age for clock in found.chronometers}
    assert ages == pytest.approx({"Th-230": 9.91739906102785, "Pa-231": 40.6479624664778}, rel=1e-8)
    assert found.upper == found.chronometers[0].upper
    then = decay.backward(chain, measured, "9.91739906102785 y")
    # The reference has no Th-231 then; in equilibrium it would hold 4.1e-12 of that sum.
    ratio = (then["Pa-231"] + then["Th-231"]) / then["U-235"]
    assert ratio == pytest.approx(3.02469916529211e-08, rel=1e-6)


def test_equal_half_lives():
    found = decay.age(line(A="0.9 s", B="0.9 s"), {"A": 0.25, "B": 0.346573590279973}, unit="atoms")
    assert found.to("s").age == pytest.approx(1.8, rel=1e-8)


def test_decay_during_the_count():
    chain, measured = line(Ba140="12.752 d", La140="1.6781 d"), {"La140/Ba140": 0.821110613548593}
    counted = decay.age(chain, measured, unit="decays", counting_time="1 d")
    assert counted.to("d").age == pytest.approx(3, rel=1e-8)
    instant = decay.age(chain, measured, unit="activity")
    assert instant.to("d").age == pytest.approx(3.48055264705458, rel=1e-8)


@pytest.mark.parametrize(
    ("uranium", "thorium", "expected"),
    [(1.2149, 0.1226, 11564.8498471579), (1.668, 0.1269, 8585.50800668683)],
)
def test_published_cave_carbonates(uranium, thorium, expected):
    chain = line(U238="1.55125e-10 /y", U234="2.8221e-6 /y", Th230="9.1705e-6 /y")
    found = decay.age(chain, {"U-234/U-238": uranium, "Th-230/U-238": thorium}, unit="activity")
    assert found.age == pytest.approx(expected, rel=1e-8)
    assert [clock.name for clock in found.chronometers] == ["Th-230/U-238+U-234"]


def test_a_tabulated_chain_with_unmeasured_links():
    grown = decay.forward(None, {"U-238": "1 g", "U-234": "0.3 mg"}, "50 y")
    measured = {name: f"{grown[name]} ± 0.1% g" for name in ("U-238", "U-234", "Th-230", "Ra-226")}
    found = decay.age(None, measured)
    assert found.concordant
    np.testing.assert_allclose([clock.age for clock in found.chronometers], 50, rtol=1e-6)


def test_equilibrium_through_an_unmeasured_link():
    # Beside a constant parent the activity ratio is (1 - x)**2 for these half-lives, x = 2**-days.
    chain = line(A="1e9 y", B="1 d", C="0.5 d")
    found = decay.age(chain, {"C/A": "1.01 ± 0.02 activity"}, level=TWO_SIGMA).to("d")
    assert found.status == "lower bound only"
    assert found.lower == pytest.approx(-math.log2(1 - math.sqrt(0.97)), rel=1e-6)
    assert decay.age(chain, {"C/A": "1.2 ± 0.02 activity"}).status == "inconsistent"


def test_a_daughter_below_its_detection_limit():
    found = decay.age(tc99m.CHAIN, {"Mo-99": "100 ± 0 MBq", "Tc-99m": "<50 ± 0 MBq"}).to("h")
    assert (found.status, found.lower) == ("upper bound only", 0)
    assert found.upper == pytest.approx(6.96770472050461, rel=1e-6)
    blank = decay.age(tc99m.CHAIN, {"Mo-99": "100 ± 1 MBq", "Tc-99m": "-0.5 ± 1 MBq"})
    assert (blank.status, blank.age, blank.budget) == ("upper bound only", 0, {})


@pytest.mark.parametrize(
    ("measured", "message"),
    [
        ({"Sr-90": "1 Bq"}, "needs a daughter and an ancestor"),
        ({"Zr-90/Sr-90": 2}, "no unit"),
        ({"Zr-90/Sr-90": "2 activity"}, "Zr-90 is stable"),
        ({"Y-90/Sr-90": "1 Bq/Bq", "Y90": "1 Bq", "Sr90": "1 Bq"}, "given twice"),
        ({"Y-90": "10 decays", "Sr-90": "20 decays"}, "counting time"),
        ({"Zr-90/Y-90": "2 atoms", "Sr-90": "1 mol"}, "No measurement links"),
    ],
)
def test_bad_measurements(measured, message):
    with pytest.raises(ip.InputError, match=message):
        decay.age(sr90.CHAIN, measured)
