"""Judges, which say whether an attempt is correct, and labellers, which name a question's domain."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hf_tts.answers import grade
from hf_tts.evaluation.tasks.cells import BadRowError
from hf_tts.evaluation.tasks.gold_answers import get_accepted_answers
from hf_tts.training.curation.responders import CompletionFn, Reply, RowError

# A judge takes questions, attempts and solutions. For a row with no result, either may return None.
Judge = Callable[[list[str], list[str], list[str]], Sequence[bool | RowError | None]]
Labeller = Callable[[list[str]], Sequence[str | RowError | None]]

# The top level of the Mathematics Subject Classification (MSC2020), with shortened names.
DOMAINS = dict(
    entry.strip().split(" ", 1)
    for entry in """
    00 General; 01 History; 03 Logic and foundations; 05 Combinatorics; 06 Order and lattices;
    08 General algebraic systems; 11 Number theory; 12 Fields and polynomials; 13 Commutative algebra;
    14 Algebraic geometry; 15 Linear algebra; 16 Associative rings; 17 Nonassociative rings; 18 Category theory;
    19 K-theory; 20 Group theory; 22 Topological and Lie groups; 26 Real functions; 28 Measure and integration;
    30 Complex functions; 31 Potential theory; 32 Several complex variables; 33 Special functions;
    34 Ordinary differential equations; 35 Partial differential equations; 37 Dynamical systems;
    39 Difference and functional equations; 40 Sequences and series; 41 Approximations; 42 Harmonic analysis;
    43 Abstract harmonic analysis; 44 Integral transforms; 45 Integral equations; 46 Functional analysis;
    47 Operator theory; 49 Calculus of variations; 51 Geometry; 52 Convex and discrete geometry;
    53 Differential geometry; 54 General topology; 55 Algebraic topology; 57 Manifolds; 58 Global analysis;
    60 Probability; 62 Statistics; 65 Numerical analysis; 68 Computer science; 70 Mechanics of particles;
    74 Mechanics of solids; 76 Fluid mechanics; 78 Optics and electromagnetism; 80 Thermodynamics; 81 Quantum theory;
    82 Statistical mechanics; 83 Relativity; 85 Astronomy; 86 Geophysics; 90 Operations research;
    91 Game theory, economics and social sciences; 92 Biology and other natural sciences; 93 Systems and control;
    94 Information and communication; 97 Mathematics education
    """.split(";")  # noqa: SIM905
)
# A verdict stands alone at the end or the start of a reply. The "no" of "it has no errors" is not one.
_FINAL_VERDICT = re.compile(r"(?:^|[\n.:;,!?*{(\[>\"'—-]|\b(?:is|so))[ \t]*(yes|no)(?:\W*|</\w+>)\Z", re.IGNORECASE)
_LEADING_VERDICT = re.compile(r"\A\W*(?:\w+\W*:\W*)?(yes|no)[ \t]*[\n.,:;!*—]", re.IGNORECASE)


def get_gold_answers(reference: str, column: str = "answer") -> list[str]:
    """The accepted final answers in an `answer` or a worked `solution`. A proof has none."""
    try:
        return get_accepted_answers(reference, column)
    except BadRowError:
        return []


def judge_by_answer(questions: list[str], attempts: list[str], solutions: list[str]) -> list[bool | None]:
    """The grader's verdict on each attempt's final answer."""
    accepted_answers = map(get_gold_answers, solutions)
    return [
        any(grade(attempt, gold) for gold in golds) if golds else None
        for attempt, golds in zip(attempts, accepted_answers)
    ]


@dataclass(frozen=True)
class ModelJudge:
    """Asks a model whether an attempt agrees with the reference solution."""

    responder: CompletionFn

    def __call__(self, questions: list[str], attempts: list[str], solutions: list[str]) -> list[bool | RowError]:
        prompts = [
            f"Problem:\n{question}\n\nReference solution:\n{solution}\n\nAttempt:\n{attempt}\n\n"
            "Does the attempt reach the result of the reference solution? End your reply with Yes or No."
            for question, attempt, solution in zip(questions, attempts, solutions)
        ]
        return [_parse_verdict(reply) for reply in self.responder(prompts)]


@dataclass(frozen=True)
class ModelLabeller:
    """Asks a model for a question's class in the Mathematics Subject Classification. If it names none, General."""

    responder: CompletionFn

    def __call__(self, questions: list[str]) -> list[str | RowError]:
        classes = "\n".join(f"{code} {name}" for code, name in DOMAINS.items())
        prompts = [
            f"Subjects:\n{classes}\n\nQuestion:\n{question}\n\n"
            "Do not solve the question. Say which subject it belongs to, and end with that subject's two-digit code."
            for question in questions
        ]
        return [_parse_domain(reply) for reply in self.responder(prompts)]


def _parse_verdict(reply: Reply) -> bool | RowError:
    if verdict := _FINAL_VERDICT.search(reply.text) or _LEADING_VERDICT.search(reply.text):
        return verdict[1].lower() == "yes"
    return RowError(reply.error or "its reply has no verdict")


def _parse_domain(reply: Reply) -> str | RowError:
    if codes := [code for code in re.findall(r"\b\d\d\b", reply.text) if code in DOMAINS]:
        return DOMAINS[codes[-1]]
    return DOMAINS["00"] if reply.whole else RowError(reply.error or "its reply was cut short")
