"""The time to grade 10,000 ordinary replies, and to group the answers of a vote.

The replies are synthetic, with the answer types of MATH in about its proportions. Half of them are right. Their values
are random, so few comparisons repeat. The time includes the start of the worker process.
"""

import random
import time

from hf_tts.answers import grade, group_answers

REPLY_COUNT = 10_000
MAX_SECONDS = 20
VOTER_COUNT = 256

# The weight of an answer type, its gold answer, and the same value as a model writes it.
ANSWER_TYPES = [
    (60, "{a}", "{a}"),
    (5, "{a}.5", r"{a}.50 \text{{ meters}}"),
    (15, r"\frac{{{a}}}{{{b}}}", r"\dfrac{{{a}}}{{{b}}}"),
    (6, r"{a}\sqrt{{{b}}}", r"{a} \sqrt{{{b}}}"),
    (3, r"\frac{{{a}\pi}}{{{b}}}", r"\frac{{{a}}}{{{b}}}\pi"),
    (5, "({a},{b})", r"\left( {a}, {b} \right)"),
    (3, "{a}x+{b}", "{b} + {a}x"),
    (3, r"{a}^\circ", "{a}"),
]
REASONING = "We substitute $x = 3$ into \\(f(x) = \\frac{x^2 + 1}{2}\\), which gives 5.\n\n" * 15


def make_case(rng: random.Random) -> tuple[str, str, bool]:
    """A reply, its gold answer, and whether it is right. One reply in five has no box."""
    _, gold, written = rng.choices(ANSWER_TYPES, [weight for weight, _, _ in ANSWER_TYPES])[0]
    a, b, is_correct = rng.randrange(2, 1000), rng.randrange(2, 100), rng.random() < 0.5
    answer = written.format(a=a if is_correct else a + 1, b=b)
    ending = rf"Thus $\boxed{{{answer}}}$." if rng.random() < 0.8 else f"The final answer is ${answer}$."
    return REASONING + ending, gold.format(a=a, b=b), is_correct


def main() -> None:
    rng = random.Random(0)
    cases = [make_case(rng) for _ in range(REPLY_COUNT)]
    start_time = time.perf_counter()
    error_count = sum(grade(reply, gold) != is_correct for reply, gold, is_correct in cases)
    seconds = time.perf_counter() - start_time
    print(f"{REPLY_COUNT:,} replies: {seconds:.1f} s (limit {MAX_SECONDS} s), {error_count} wrong verdicts")

    start_time = time.perf_counter()
    group_count = len(group_answers([rf"\boxed{{{index} + \sqrt{{3}}}}" for index in range(VOTER_COUNT)]))
    print(f"vote with {group_count} distinct symbolic answers: {time.perf_counter() - start_time:.1f} s")
    if error_count or seconds > MAX_SECONDS:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
