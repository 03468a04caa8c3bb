from hypothesis import given
from hypothesis import strategies as st

from nbcluster.protocol import media
from nbcluster.protocol.media import MOST_STEPS, Media, Spread


def image(number, size=1, tag="x"):
    return Media("image", "", tag, number, number, 0.0, bytes(size))


def filled(spread, written):
    held = set()
    for each in written:
        held.add(key := (each.tag, each.number))
        held -= set(spread.add(each, key))
    return held


def numbers(spread, tag="x"):
    return [number for _, number in spread.items(image(1, tag=tag).series)]


def test_a_short_series_is_whole():
    filled(spread := Spread(), map(image, range(1, MOST_STEPS + 1)))
    assert numbers(spread) == list(range(1, MOST_STEPS + 1))


def test_a_long_series_keeps_even_steps_and_the_latest():
    filled(spread := Spread(), map(image, range(1, 10_001)))
    assert numbers(spread) == [*range(1, 10_000, 64), 10_000]


def test_a_large_series_does_not_cost_a_small_one_its_steps():
    written = [image(n, size, tag) for n in range(1, 101) for tag, size in (("x", 100), ("y", 1))]
    filled(spread := Spread(1000), written)
    assert numbers(spread) == [*range(1, 100, 16), 100]
    assert numbers(spread, "y") == list(range(1, 101))


def test_a_step_that_is_too_large_by_itself_is_kept_alone():
    filled(spread := Spread(10), [image(n, 50) for n in (1, 2, 3)])
    assert (numbers(spread), spread.has_lost_series) == ([3], False)


def test_a_step_that_comes_again_is_dropped():
    filled(spread := Spread(), map(image, (1, 2, 3)))
    assert spread.add(image(2), "again") == ["again"]
    assert numbers(spread) == [1, 2, 3]


def test_a_new_tag_at_every_step_loses_the_oldest(monkeypatch):
    monkeypatch.setattr(media, "MOST_SERIES", 3)
    held = filled(spread := Spread(), [image(1, tag=tag) for tag in "abcde"])
    assert (held, spread.has_lost_series) == ({("c", 1), ("d", 1), ("e", 1)}, True)


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 400)), min_size=1, max_size=150))
def test_it_stays_in_its_room_and_names_all_that_it_drops(writes):
    written = [image(number, size, tag) for number, (tag, size) in enumerate(writes, 1)]
    held = filled(spread := Spread(1000), written)
    assert held == {(tag, number) for tag in "abc" for number in numbers(spread, tag)}
    assert spread.size == sum(len(written[number - 1].value) for _, number in held) <= 1000
    assert (written[-1].tag, written[-1].number) in held
