"""What the trainer sets up in a library reaches workers, or stops them with its line."""

import csv
import fractions
import io
import linecache
import mimetypes
import os
import re
import sys

import pytest
import torch
from app.forked import forks, ours, run_scenarios, scenario

import safeloader

sys.path.append(os.path.abspath("site-packages"))
import mixer
from app import decks
from mixer import settings

OFFSET = 1
CLIENT = mixer.Settings()


def blamed_line(read, **options):
    """The line that the error names, or None if the epoch runs."""
    try:
        ours(read, pickling="warn", **options)
    except safeloader.PicklabilityError as error:
        assert "worker_init_fn" in str(error) and "quiet" in str(error), error
        return linecache.getline(
            __file__, int(re.findall(r"calls.py:(\d+): ", str(error))[-1])
        ).strip()
    return None


@scenario
def globals_and_class_attributes():
    for gain in (2, 3):
        before = mixer.set_gain(gain)
        mixer.Engine.prefer(f"after {before}")
        yield mixer.state


@scenario
def objects_that_are_changed_in_place():
    from mixer import configure

    configure("io", rate=16000)
    mixer.search_path.append("samples")
    settings.update(channels=2)
    yield mixer.state
    settings.channels = 6
    mixer.search_path.clear()
    yield mixer.state


@scenario
def state_of_the_thread():
    mixer.sing("bass")
    mixer.set_tempo(90)
    with mixer.quality("high"):
        yield mixer.state
    yield mixer.state


@scenario
def a_registry():
    global OFFSET

    @mixer.register("shift")
    def shift(x):
        return x + OFFSET

    for offset in (5, 6):
        OFFSET = offset
        yield lambda: (mixer.apply("shift", 1), mixer.apply("double", 1))
    del mixer.effects._EFFECTS["shift"]
    yield lambda: list(mixer.effects._EFFECTS)


@scenario
def a_plugin_that_workers_do_not_import():
    import mixer_echo

    mixer_echo.register_effects()
    yield lambda: mixer.apply("echo", "a")
    del mixer.effects._EFFECTS["echo"]


@scenario
def what_worker_code_set_is_not_left_for_the_next_dataset():
    def louder():
        mixer.set_gain(99)

    yield louder
    yield mixer.state


@scenario
def only_what_cannot_be_sent_stops_the_run():
    mixer.describe("no set-up")
    handle = mixer.load("a cache")
    mixer.attach(":memory:")
    mixer.start()
    assert blamed_line(mixer.count_changes) == 'mixer.attach(":memory:")'
    assert blamed_line(mixer.must_be_started) == "mixer.start()"
    assert blamed_line(mixer.state) is None, "workers use neither"
    assert ours(mixer.has_database) == ["False"] * 2, 'pickling="quiet" goes on without it'
    assert not handle.locked()


@scenario
def set_up_that_workers_repeat_does_not_stop_it():
    def prepare(worker):
        mixer.attach(":memory:")
        mixer.start()

    for read in (mixer.count_changes, mixer.must_be_started):
        assert blamed_line(read, worker_init_fn=prepare) is None


@scenario
def an_error_inside_the_library_says_how_to_tell():
    getattr(mixer, "sta" + "rt")()
    assert forks(mixer.must_be_started) == ["None"] * 2
    with pytest.raises(LookupError, match=r"(?s)inside mixer.*num_workers=0.*worker_init_fn"):
        ours(mixer.must_be_started)
    with pytest.raises(ZeroDivisionError) as caught:
        ours(lambda: 1 / 0)
    assert "set-up" not in str(caught.value)


@scenario
def deleted_entries_and_new_attributes():
    del mixer.aliases["bass"]
    yield lambda: mixer.aliases
    CLIENT.timeout = 1
    yield lambda: CLIENT.timeout


@scenario
def a_switch_that_a_librarys_method_has_turned_on():
    decks.MUTED.mute()
    yield lambda: decks.MUTED.muted


@scenario
def work_that_an_object_has_marked_as_done_is_done_again():
    assert decks.PLAYED.first_track() == "intro"
    yield lambda: decks.PLAYED.first_track()


@scenario
def work_that_the_trainer_had_an_object_do_is_there():
    decks.LOADED.load_tracks()
    yield lambda: (decks.LOADED.is_loaded, decks.LOADED._tracks)


@scenario
def a_class_method_that_is_called_on_a_subclass():
    yield lambda: mixer.Turbo().speed()
    mixer.Turbo.prefer("fast")
    yield lambda: mixer.Turbo().speed()


@scenario
def the_standard_library_and_torch():
    with torch.backends.mkldnn.flags(enabled=False):
        yield lambda: torch.backends.mkldnn.enabled
    csv.register_dialect("piped", delimiter="|")
    mimetypes.add_type("audio/x-stem", ".stem")
    yield lambda: (list(csv.reader(["a|b"], "piped")), mimetypes.guess_type("a.stem"))
    torch.save(fractions.Fraction(1, 3), file := io.BytesIO())
    with torch.serialization.safe_globals([fractions.Fraction]):
        yield lambda: torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    yield lambda: fractions.Fraction in torch.serialization.get_safe_globals()


@scenario
def pillow_plugins():
    Image = pytest.importorskip("PIL.Image")
    ImageFile = pytest.importorskip("PIL.ImageFile")

    class Strip(ImageFile.ImageFile):
        format = "STRIP"

        def _open(self):
            self._size, self._mode = (2, 1), "L"
            self.tile = [ImageFile._Tile("raw", (0, 0, 2, 1), 5, ("L", 0, 1))]

    Image.register_open(Strip.format, Strip, lambda start: start.startswith(b"STRIP"))
    Image.register_extension(Strip.format, ".strip")
    yield lambda: Image.open(io.BytesIO(b"STRIP\x01\x02")).tobytes()
    yield lambda: [Image.registered_extensions()[each] for each in (".strip", ".png")]


if __name__ == "__main__":
    run_scenarios()
