"""What a model may ask for. Real models stay far below; the docs state these figures."""

from accc.dialects.nn.builder import LimitError

# Counted after functions are inlined, and loops and recurrences are unrolled.
MAX_NODES = 200_000
# Of subgraphs and function calls within each other.
MAX_NESTING = 24
# Of a loop that only its condition ends.
MAX_OPEN_ITERATIONS = 1_000
# Protocol buffers end here; larger models keep their weights in side files.
MAX_FILE_BYTES = 2 << 30


def check_nodes(count: int) -> None:
    if count > MAX_NODES:
        raise LimitError(
            f"with functions, loops and recurrences expanded the model has {count:,} nodes or "
            f"more, over the limit of {MAX_NODES:,}; compile it in parts, with --outputs"
        )


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise LimitError(
            f"functions and subgraphs are nested deeper than the limit of {MAX_NESTING}, or a "
            "function calls itself; flatten the model"
        )
