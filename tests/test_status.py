import json

import pytest

from llama_suffix.build import stage
from llama_suffix.build.plan import BuildPlan, with_flags
from llama_suffix.series.sync import sync
from llama_suffix.toolchain.build_tools import Toolchain
from llama_suffix.toolchain.profile import load_profile

from support.miniature import write
from support.stages import staged


@pytest.mark.thorough
def test_it_remembers_the_stock_of_a_graft(mini, cli, tmp_path):
    """tests/build/test_graft.py has the real build, and runs the command."""
    stock, workspace = tmp_path / "my stock", mini.project.workspace
    write(stock, {"ggml.dll": "one"})
    write(workspace.stages, {"b100-graft-1/ggml.dll": "one"})
    project = with_flags(mini.project, graft={"stock": str(stock)})
    plan = BuildPlan(Toolchain(project, load_profile(project, "graft")), *sync(project, None))
    stage.select(
        workspace, staged(workspace.stages / "b100-graft-1", profile="graft", tag="b100"), plan.inputs, str(stock)
    )
    status = json.loads(cli(mini.root, "status", "--json").stdout)
    assert (status["stock"], status["up_to_date"]) == (str(stock), True)
    write(stock, {"ggml.dll": "another"})
    status = json.loads(cli(mini.root, "status", "--json").stdout)
    assert status["next"] == f"llama-suffix build --profile graft --stock '{stock}'"
    mini.release("b101", "next", {"more.txt": "x\n"})
    assert (
        "`llama-suffix build --profile graft gate`" in cli(mini.root, "rebase", "--onto", "b101", "--no-check").stdout
    )
