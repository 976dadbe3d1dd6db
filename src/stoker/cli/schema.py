import json
from typing import Annotated

import typer

app = typer.Typer()


@app.command()
def schema(
    name: Annotated[str, typer.Argument(metavar="site|workload|plan|contract|record", help="Kind of file.")],
) -> None:
    """Print the JSON Schema of a site config, a workload, a sweep plan, a contract or a record."""
    from stoker.workflows.json_schemas import json_schema

    print(json.dumps(json_schema(name), indent=1))
