import json
import os
import sys

import pytest

from llama_suffix.core.errors import Failure
from llama_suffix.host import oneapi, vendor_scripts, visual_studio

from support import oneapi_stand_in as stand_in
from support.windows_programs import Windows


@pytest.fixture
def root(tmp_path):
    return tmp_path / "Program Files (x86)" / "Intél" / "oneAPI"


def install(root, versions, *, windows=True):
    for name, numbers in versions.items():
        for number in numbers:
            stand_in.component(root, name, number, windows=windows)


def test_versions_of_both_layouts_sort_by_number(root):
    install(root, {"compiler": ["2025.3", "2025.10", "latest"]})
    stand_in.unified(root, "2026.0", windows=True)
    stand_in.write(root / "compiler" / "2027.0" / "bin" / "ifx.exe")
    found = oneapi.installed([root.parent / "absent", root], windows=True)
    assert [each.version for each in found] == ["2026.0", "2025.10", "2025.3"]
    assert oneapi.installed([root / "2026.0"], windows=True) == found
    assert oneapi.choose(found, None).version == "2026.0"
    assert oneapi.choose(found, "2025.3.3").version == "2025.3"
    with pytest.raises(Failure, match=r"2025\.1, but .* has 2026\.0, 2025\.10, 2025\.3"):
        oneapi.choose(found, "2025.1")


def test_components_follow_the_chosen_compiler(root):
    both = ["2025.3", "2026.0"]
    install(root, {"compiler": both, "mkl": both, "dnnl": ["2025.2", "2026.0"], "umf": ["0.10", "1.1", "latest"]})
    (root / "umf" / "1.2").mkdir()
    versions = {name: folder.name for name, folder in oneapi.OneApi(root, "2025.3", True).components.items()}
    assert versions == {"compiler": "2025.3", "mkl": "2025.3", "dnnl": "2025.2", "umf": "1.1"}


@pytest.mark.windows
@pytest.mark.thorough  # on Linux it starts Wine
class TestThroughCmd:
    """A real cmd.exe, in a shell that has every fault that is known to break Intel's scripts."""

    @pytest.fixture
    def set_up(self, root):
        windows = Windows()
        studio = visual_studio.VisualStudio("Build Tools", (18, 0), root.parent.parent / "Visual Studio" / "18")
        stand_in.visual_studio(studio.folder)
        hostile = {
            "NoDefaultCurrentDirectoryInExePath": "1",
            "SETVARS_COMPLETED": "1",
            "CMPLR_ROOT": "C:\\old",
            "INCLUDE": "C:\\old;" * 1100,
            "PATH" if sys.platform == "win32" else "WINEPATH": '"C:\\a & b (x86)";' + "C:\\long;" * 1100,
            "MINE": "é=漢 & %x%",
        }

        def capture(route):
            chain = [windows.path(script) for script in (studio.script, *route)]
            return vendor_scripts.capture_batch(chain, windows.env | hostile | studio.hints, [*windows.launcher, "cmd"])

        return lambda version: (oneapi.OneApi(root, version, True).environment(capture), windows.path)

    def test_the_chosen_version_of_the_component_layout(self, root, set_up):
        install(root, {"compiler": ["2025.3", "2026.0"], "mkl": ["2025.3", "2026.0"]})
        env, spelt = set_up("2025.3")
        assert env["CMPLR_ROOT"] == spelt(root / "compiler" / "2025.3")
        assert env["PATH"].split(";")[:2] == [spelt(root / name / "2025.3" / "bin") for name in ("compiler", "mkl")]
        assert env["ONEAPI_ROOT"] == str(root)
        assert env["VSCMD_VER"] == "17.14.0"
        assert "C:\\old" not in env["INCLUDE"]
        assert env["MINE"] == "é=漢 & %x%"

    def test_the_unified_layout(self, root, set_up):
        folder = stand_in.unified(root, "2026.0", windows=True)
        env, spelt = set_up("2026.0")
        assert env["CMPLR_ROOT"] == spelt(folder)
        assert env["VS2026INSTALLDIR"] == env["VS2022INSTALLDIR"]

    def test_the_components_own_scripts_are_preferred(self, root, set_up):
        install(root, {"compiler": ["2026.0"]})
        stand_in.unified(root, "2026.0", windows=True)
        env, spelt = set_up("2026.0")
        assert env["CMPLR_ROOT"] == spelt(root / "compiler" / "2026.0")

    @pytest.mark.parametrize("fault", ["echo 'vars.bat' is not recognized", "exit 1"])
    def test_a_broken_script_gives_way_to_the_other_layout(self, root, set_up, fault):
        stand_in.write(stand_in.component(root, "compiler", "2026.0", windows=True) / "env" / "vars.bat", f"@{fault}\n")
        folder = stand_in.unified(root, "2026.0", windows=True)
        env, spelt = set_up("2026.0")
        assert env["CMPLR_ROOT"] == spelt(folder)

    def test_a_failure_quotes_the_script(self, root, set_up):
        stand_in.write(stand_in.unified(root, "2026.0", windows=True) / "oneapi-vars.bat", "@echo no licence\n")
        with pytest.raises(Failure, match="no licence"):
            set_up("2026.0")


@pytest.mark.skipif(sys.platform == "win32", reason="bash scripts")
def test_capture_through_bash(root):
    install(root, {"compiler": ["2025.3"], "mkl": ["2025.3"]}, windows=False)
    shell = os.environ | {"MINE": "two\nlines", "DNNLROOT": "/old"}
    env = oneapi.OneApi(root, "2025.3").environment(lambda route: vendor_scripts.capture(route, shell))
    assert env["PATH"] == f"{root}/compiler/2025.3/bin:{root}/mkl/2025.3/bin:{os.environ['PATH']}"
    assert env["MINE"] == "two\nlines"
    assert "DNNLROOT" not in env


class TestVisualStudio:
    @pytest.fixture
    def listed(self, monkeypatch, tmp_path):
        def answer(with_cpp, without=()):
            def vswhere(*filters):
                entries = [
                    {"installationPath": str(tmp_path / v), "installationVersion": v, "isPrerelease": v == "19.0.1"}
                    for v in (with_cpp if filters else [*with_cpp, *without])
                ]
                return visual_studio.parse_vswhere(json.dumps(entries))

            monkeypatch.setattr(visual_studio, "_ask_vswhere", vswhere)

        return answer

    def test_the_newest_release_unless_one_is_chosen(self, listed, tmp_path):
        listed(["17.9.3", "19.0.1", "17.14.2"])
        assert visual_studio.find().version == (17, 14, 2)
        assert visual_studio.find((tmp_path / "17.9.3").resolve()).version == (17, 9, 3)
        with pytest.raises(Failure, match=r"windows\.visual_studio names"):
            visual_studio.find(tmp_path)

    @pytest.mark.parametrize(("without", "fix"), [([], "Microsoft.VisualStudio.BuildTools"), (["17.1"], "Modify")])
    def test_the_fix_fits_what_is_missing(self, listed, without, fix):
        listed([], without)
        with pytest.raises(Failure) as raised:
            visual_studio.find()
        assert fix in raised.value.next_step
