"""The search for cuda.h."""

from types import SimpleNamespace

import pytest

from codegen import locate
from codegen.errors import HeaderError
from codegen.generate import generate
from tests.codegen.headers import write_header

# In the order of the search: each place, and the folder under it that holds the header.
PLACES = {
    "CYMEMPOOL_CUDA_INCLUDE": "",
    "CUDA_HOME": "include",
    "CUDA_PATH": "include",
    "cuda.pathfinder": "",
    "sys.path": "nvidia/cu13/include",
}


@pytest.fixture
def find(tmp_path, monkeypatch):
    """Run a search on a machine that has a header in just the places given."""

    def find(places, search=locate.find_header, **changes):
        for place in places:
            write_header(tmp_path / place / PLACES[place], **changes)
        found = str(tmp_path / "cuda.pathfinder") if "cuda.pathfinder" in places else None
        with monkeypatch.context() as patch:
            for variable in list(PLACES)[:3]:
                patch.setenv(variable, str(tmp_path / variable) if (tmp_path / variable).exists() else "")
            patch.setattr(locate, "find_nvidia_header_directory", {"cudart": found}.get)
            patch.setattr(locate, "sys", SimpleNamespace(path=[str(tmp_path / "sys.path")]))
            return search()

    return find


@pytest.mark.parametrize("first", range(len(PLACES)), ids=PLACES)
def test_first_place_that_has_a_header_wins(tmp_path, find, first):
    places = list(PLACES)[first:]

    assert find(places) == tmp_path / places[0] / PLACES[places[0]] / "cuda.h"


def test_cuda_12_wheel_is_found_on_the_path(tmp_path, find):
    header = write_header(tmp_path / "sys.path/nvidia/cuda_runtime/include")

    assert find([]) == header


def test_cuda_home_without_headers_is_passed_over(tmp_path, find):
    (tmp_path / "CUDA_HOME").mkdir()

    assert find(["cuda.pathfinder"]) == tmp_path / "cuda.pathfinder/cuda.h"


def test_wrong_override_is_an_error_though_other_headers_exist(tmp_path, find):
    (tmp_path / "CYMEMPOOL_CUDA_INCLUDE").mkdir()

    with pytest.raises(HeaderError, match=f"no {tmp_path}/CYMEMPOOL_CUDA_INCLUDE/cuda.h"):
        find(["CUDA_HOME", "cuda.pathfinder"])


def test_no_header_lists_every_place_and_what_to_set(find):
    with pytest.raises(HeaderError, match=".*".join([*PLACES, "set CYMEMPOOL_CUDA_INCLUDE"])):
        find([])


def test_unusable_header_says_which_place_gave_it(tmp_path, find):
    with pytest.raises(HeaderError, match=r"found through CUDA_HOME.*too old"):
        find(["CUDA_HOME"], lambda: generate(tmp_path / "out"), version=11080)
