import os
import random
import subprocess
import sys

import pytest

from keblm_ray.store import Location

OTHER_GROUP = 54321


pytestmark = pytest.mark.usefixtures("usual_umask")


def mode(path):
    return path.stat().st_mode & 0o777


def note(path, file_mode, folder_mode=0o755):
    path.parent.mkdir(exist_ok=True)
    path.write_text("Has a fever.")
    path.chmod(file_mode)
    path.parent.chmod(folder_mode)
    return path


def copy(originals, target):
    Location.of(target).as_private_as(map(Location.of, originals)).write_bytes(b"fever")
    return target


@pytest.mark.parametrize(
    ("file_mode", "folder_mode", "expected"),
    [
        (0o644, 0o755, 0o644),
        (0o600, 0o755, 0o600),
        (0o400, 0o755, 0o600),
        (0o640, 0o755, 0o640),
        (0o644, 0o700, 0o600),
        (0o644, 0o750, 0o640),
    ],
)
def test_a_copy_is_as_readable_as_its_original(tmp_path, file_mode, folder_mode, expected):
    tmp_path.chmod(0o700)  # It holds both, so it makes no difference.
    originals = [note(tmp_path / "open/a", 0o644), note(tmp_path / "in/b", file_mode, folder_mode)]
    assert mode(copy(originals, tmp_path / "new/folder/copy")) == expected


def test_a_link_counts_as_its_target_and_an_earlier_copy_is_closed(tmp_path):
    (link := tmp_path / "link").symlink_to(note(tmp_path / "in/a", 0o644, 0o700))
    assert mode(copy([link], note(tmp_path / "out/copy", 0o664))) == 0o600


@pytest.mark.skipif(os.geteuid(), reason="Only root can give a file to any group.")
def test_nobody_can_read_a_copy_who_cannot_read_its_original(tmp_path):
    def can_read(path, groups):
        def has(part, bit):
            return mode(part) & (bit << 3 if part.stat().st_gid in groups else bit)

        return has(path, 4) and has(path.parent, 1)

    rng, ours = random.Random(0), os.getegid()
    for number in range(200):
        original = note(tmp_path / f"in{number}/a", rng.randrange(0o777), rng.randrange(0o777))
        (out := tmp_path / f"out{number}").mkdir()
        for path in (original, original.parent, out):
            os.chown(path, -1, rng.choice([ours, OTHER_GROUP]))
        out.chmod(rng.choice([0o755, 0o2755]))
        made = copy([original], out / "copy")
        for groups in ([], [ours], [OTHER_GROUP], [ours, OTHER_GROUP]):
            assert can_read(original, groups) or not can_read(made, groups)


@pytest.mark.parametrize(("before", "expected"), [("", 0o600), ("a log of others", 0o644)])
def test_a_file_that_the_shell_made_for_the_output_is_closed(tmp_path, before, expected):
    original, out = note(tmp_path / "in/a", 0o600), tmp_path / "spans.jsonl"
    out.write_text(before)
    program = "from keblm_ray.store import Location, outputs; import sys\n"
    program += "outputs.protect_standard_output([Location.of(sys.argv[1])])"
    with out.open("a") as stream:
        subprocess.run([sys.executable, "-c", program, original], stdout=stream, check=True)
    assert mode(out) == expected


@pytest.mark.parametrize("given", [0o600, 0o644])
def test_the_output_is_as_private_as_a_file_that_the_shell_opened_as_input(tmp_path, given):
    mentions, out = note(tmp_path / "mentions.txt", given), note(tmp_path / "linked.jsonl", 0o644)
    program = "from keblm_ray.store import outputs; outputs.protect_standard_output([])"
    with mentions.open() as source, out.open("w") as target:
        subprocess.run([sys.executable, "-c", program], stdin=source, stdout=target, check=True)
    assert mode(out) == given
