"""A contract for import-linter. Its own `acyclic_siblings` also forbids cycles between folders."""

import graphlib

from importlinter import Contract, ContractCheck, fields, output
from importlinter.application.contract_utils import AlertLevel, remove_ignored_imports


class NoCycles(Contract):
    """No module imports itself through others, at its top or inside a function."""

    ignored_imports = fields.SetField(subfield=fields.ImportExpressionField(), required=False)

    def check(self, graph, verbose):
        remove_ignored_imports(graph, self.ignored_imports, AlertLevel.ERROR)
        imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
        try:
            graphlib.TopologicalSorter(imports).prepare()
        except graphlib.CycleError as error:
            return ContractCheck(kept=False, metadata={"cycle": error.args[1][::-1]})
        return ContractCheck(kept=True)

    def render_broken_contract(self, check):
        output.print_error(" -> ".join(check.metadata["cycle"]))
