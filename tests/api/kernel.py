"""A real Jupyter kernel, whose cells a test runs one by one."""

import json
import os
from contextlib import contextmanager

import lxml.html
from jupyter_client import KernelManager
from nbclient import NotebookClient
from nbformat import v4

SECONDS_FOR_A_CELL = 600


class Kernel:
    def __init__(self, client):
        self.client = client

    def run(self, source):
        """Returns the cell's outputs, as the notebook would store them."""
        cells = self.client.nb.cells
        cells.append(v4.new_code_cell(source))
        return self.client.execute_cell(cells[-1], len(cells) - 1).outputs

    def value(self, expression):
        [printed] = self.run(f"import json; print(json.dumps({expression}))")
        return json.loads(printed.text)


@contextmanager
def started_in(folder, **variables):
    """Under pytest's variable, a kernel would not capture its descriptors, as it does for users."""
    environment = {k: v for k, v in os.environ.items() if k != "PYTEST_CURRENT_TEST"}
    environment |= {"IPYTHONDIR": str(folder.parent / "ipython"), **variables}
    manager = KernelManager(
        kernel_name="python3", client_class="jupyter_client.asynchronous.AsyncKernelClient"
    )
    client = NotebookClient(v4.new_notebook(), manager, timeout=SECONDS_FOR_A_CELL)
    client.reset_execution_trackers()
    with client.setup_kernel(cwd=str(folder), env=environment, cleanup_kc=True):
        yield Kernel(client)


def printed(outputs):
    return "".join(output.text for output in outputs if output.output_type == "stream")


def drawn(outputs):
    """Returns the parsed HTML of each output that has any."""
    pages = (output.get("data", {}).get("text/html") for output in outputs)
    return [lxml.html.fragment_fromstring(page.strip(), "div") for page in pages if page]
