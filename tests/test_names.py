import ast
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_no_two_classes_of_the_library_share_a_name():
    homes = defaultdict(list)
    for path in [*ROOT.glob("orchestrator/**/*.py"), *ROOT.glob("storage/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(str(path.relative_to(ROOT)))
    assert "Episode" in homes
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
