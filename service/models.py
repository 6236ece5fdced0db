"""The shapes of requests and answers, which also make the OpenAPI schema."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from gemmtune.tuner.devices import find_device
from gemmtune.tuner.results.record import MAX_NAME_CHARS
from gemmtune.tuner.selection import Question
from gemmtune.tuner.values import BUILTIN_KERNEL, Problem, Source, TritonVersion
from gemmtune.tuner.values.problem import MAX_SIZE

MOST_PROBLEMS = 256
MOST_LISTED = 1000

Size = Annotated[int, Field(ge=1, le=MAX_SIZE)]
# No control characters: a database cannot hold a NUL.
Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_CHARS, pattern=r"^[^\x00-\x1f]*$")]
# A form that was left blank sends an empty value, which counts as absent.
OptionalName = Annotated[str, Field(max_length=MAX_NAME_CHARS, pattern=r"^[^\x00-\x1f]*$")]


class Strict(BaseModel):
    """A misspelt field must not be answered as if it had its default."""

    model_config = ConfigDict(extra="forbid")


class ProblemFields(Strict):
    m: Size = Field(examples=[256])
    n: Size = Field(examples=[4096])
    k: Size = Field(examples=[4096])
    batch: Annotated[Size, BeforeValidator(lambda value: 1 if value == "" else value)] = 1
    dtype: OptionalName = "bf16"
    out_dtype: OptionalName | None = None
    layout: OptionalName = "nt"

    def problem(self) -> Problem:
        return Problem.of(
            self.m,
            self.n,
            self.k,
            batch=self.batch,
            dtype=self.dtype or None,
            out_dtype=self.out_dtype or None,
            layout=self.layout or "nt",
        )


class Subject(Strict):
    device: Name = Field(description="A name, never a path.", examples=["h100"])
    triton: OptionalName | None = Field(None, examples=["3.6.0"])
    kernel: OptionalName = BUILTIN_KERNEL

    def question_about(self, problem: Problem) -> Question:
        triton = TritonVersion.parse_if_given(self.triton)
        return Question(find_device(self.device), problem, triton, self.kernel or BUILTIN_KERNEL)


class BestQuery(Subject, ProblemFields):
    def question(self) -> Question:
        return self.question_about(self.problem())


class CountedProblem(ProblemFields):
    count: int = Field(
        1, description="Ignored, so that the output of `shapes` can be sent as it is."
    )


class BestBatch(Subject):
    problems: list[CountedProblem] = Field(max_length=MOST_PROBLEMS)


class SpaceQuery(BestQuery):
    rules: Literal["native", "xla"] = "native"
    exhaustive: bool = False


class ListQuery(Strict):
    device: Name | None = None
    kernel: Name | None = None
    limit: int = Field(100, ge=1, le=MOST_LISTED)


class ResultsQuery(Strict):
    device: Name = Field(examples=["h100"])
    kernel: Name = BUILTIN_KERNEL
    limit: int = Field(MOST_LISTED, ge=1, le=MOST_LISTED)


class LintRequest(Strict):
    text: str = Field(examples=["config { block_m: 16 block_n: 16 block_k: 256 num_warps: 4 }"])
    path: Name = Field(
        "hints.txtpb", description="Only a label, and the name that implies devices."
    )
    rules: Literal["native", "xla"] | None = None
    devices: list[Name] = Field([], max_length=16)
    triton: Name | None = None
    dtypes: list[Name] = Field([], max_length=16)
    problems: list[CountedProblem] = Field([], max_length=32)


class Best(BaseModel):
    config: dict[str, int | bool]
    kernel: str
    source: Source
    time_us: float | None
    baseline_us: float | None
    triton: str
    stale: bool
    basis: str
    nearest: dict[str, Any] | None
    warnings: list[str]


class BestAnswers(BaseModel):
    answers: list[Best]


class Uploaded(BaseModel):
    received: int
    added: int


class Health(BaseModel):
    status: Literal["ok", "degraded"]
    database: Literal["ok", "unreachable"]
    version: str


class Refusal(BaseModel):
    detail: str
