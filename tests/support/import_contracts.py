"""A contract for import-linter, which `pyproject.toml` names."""

from importlinter import Contract, ContractCheck, output


class NoCycleThroughInit(Contract):
    """Finds the one kind of circle that `acyclic_siblings` cannot see: through a package's own `__init__.py`."""

    def check(self, graph, verbose):
        ours = [module for module in graph.modules if not graph.is_module_squashed(module)]
        cycles = [
            (package, *chain)
            for package in sorted(filter(graph.find_children, ours))
            for imported in sorted(graph.find_modules_directly_imported_by(package) - {package})
            if (chain := graph.find_shortest_chain(imported, package))
        ]
        return ContractCheck(kept=not cycles, metadata={"cycles": cycles})

    def render_broken_contract(self, check):
        for cycle in check.metadata["cycles"]:
            output.print_error(" -> ".join(cycle))
