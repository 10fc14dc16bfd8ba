"""`rm.column` and `rm.check`: how users declare functions that a build runs on every episode."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, StringConstraints, ValidationError

from robomind_assets.model.errors import RobomindError, first_problem
from robomind_assets.model.layout import Frozen

type Dtype = Literal["float32", "float64", "int64", "bool", "str"]
type Function = Callable[..., Any]


class Declaration(Frozen):
    """All that decides a function's values, but for its code. It is stored with them."""

    inputs: tuple[str, ...]
    version: Annotated[str, StringConstraints(min_length=1)] | int
    per: Literal["frame", "episode"] | None = Field(description="None for a check, which makes findings")
    name: Annotated[str, StringConstraints(pattern=r"^[A-Za-z][A-Za-z0-9_.]*$")] | None = None
    dtype: Dtype | None = None


@dataclass(frozen=True)
class DeclaredFunction:
    """A decorated function. It can still be called as it was written."""

    function: Function
    declaration: Declaration
    setup: Callable[[], object] | None
    gpu: bool

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.function(*arguments, **options)


@dataclass(frozen=True)
class Finding:
    """What a check found. Both frames are included, and by default it covers the whole episode.

    `severity`, from 0 to 1, ranks episodes in the report. `value` is the number that was measured, if there is one.
    """

    message: str
    start_frame: int = 0
    end_frame: int | None = None
    severity: float = 0.5
    value: float = 0.0


def column(
    *,
    inputs: Sequence[str],
    version: str | int,
    per: Literal["frame", "episode"] = "frame",
    name: str | None = None,
    dtype: Dtype | None = None,
    setup: Callable[[], object] | None = None,
    gpu: bool = False,
) -> Callable[[Function], DeclaredFunction]:
    """Declare a function of one episode as a column. List it under `columns` in robomind.toml.

    Args:
        inputs: What the function reads as `episode[name]`: the state, the action, signals, cameras, or columns
            that are listed before it.
        version: Change it, and the next build derives every episode again.
        per: Whether the function returns a value or vector for each "frame", or one for the "episode".
        name: The column's name in samples. By default the function's.
        dtype: By default float32, int64, bool or str, whichever suits the first episode's values.
        setup: Called once in each worker, such as to load a model. The function gets the result as second argument.
        gpu: Run where there is a GPU: in one process on this machine, or with a GPU for each task on a Ray cluster.
    """
    return _decorator(setup, gpu, inputs=inputs, version=version, per=per or "", name=name, dtype=dtype)


def check(
    *, inputs: Sequence[str], version: str | int, setup: Callable[[], object] | None = None, gpu: bool = False
) -> Callable[[Function], DeclaredFunction]:
    """Declare a function of one episode as a check. List it under `checks` in robomind.toml.

    It returns or yields a message or an `rm.Finding` for each fault, and None if there is none. The findings' kind
    is the function's name. The options are those of `rm.column`.
    """
    return _decorator(setup, gpu, inputs=inputs, version=version, per=None)


def _decorator(
    setup: Callable[[], object] | None, gpu: bool, inputs: Sequence[str], **fields: Any
) -> Callable[[Function], DeclaredFunction]:
    try:
        declaration = Declaration(inputs=(inputs,) if isinstance(inputs, str) else tuple(inputs), **fields)
    except ValidationError as error:
        raise RobomindError(f"{first_problem(error)}. See help(rm.column).") from None
    return lambda function: DeclaredFunction(function, declaration, setup, gpu)
