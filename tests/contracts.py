"""A contract for import-linter, whose own see no circle through a package's `__init__.py`."""

from graphlib import CycleError, TopologicalSorter

from importlinter import Contract, ContractCheck, fields, output
from importlinter.application import contract_utils


class NoCircle(Contract):
    ignored_imports = fields.SetField(subfield=fields.ImportExpressionField(), required=False)

    def check(self, graph, verbose):
        contract_utils.remove_ignored_imports(
            graph, self.ignored_imports, contract_utils.AlertLevel.ERROR
        )
        imported = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
        try:
            TopologicalSorter(imported).prepare()
        except CycleError as error:
            return ContractCheck(kept=False, metadata={"circle": error.args[1][::-1]})
        return ContractCheck(kept=True)

    def render_broken_contract(self, check):
        output.print_error(" -> ".join(check.metadata["circle"]))
