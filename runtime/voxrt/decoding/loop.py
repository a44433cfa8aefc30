"""The one decode loop. Searches share each step, and a finished one's rows go to the next."""

from collections.abc import Callable, Iterator

from voxrt.decoding.cursor import Cursor
from voxrt.decoding.search import Search
from voxrt.timing import stage


def decode_steps(
    cursor: Cursor, next_search: Callable[[int], Search | None], *, beam_size: int = 1
) -> Iterator[list[Search]]:
    """Run searches of at most `beam_size` rows each. After each step, yield those it finished.

    `next_search` is called with a free row whenever there is room, also after it has returned
    None, so the caller can answer a finished search with another. A search's result does not
    depend on which others ran beside it.
    """
    # Each search's open hypotheses are in these rows. Together they are rows 0..n, with no gaps.
    rows: dict[Search, list[int]] = {}
    while True:
        while (len(rows) + 1) * beam_size <= cursor.rows:
            row = sum(map(len, rows.values()))
            if (search := next_search(row)) is None:
                break
            rows[search] = [row] * _prefill(cursor, row, search)
            yield _settle(cursor, rows)
        if not rows:
            return
        last_tokens = {
            row: hypothesis.tokens[-1]
            for search, own in rows.items()
            for row, hypothesis in zip(own, search.open, strict=True)
        }
        with stage("step", tokens=len(last_tokens)):
            step = cursor.step(0, [[last_tokens[row]] for row in range(len(last_tokens))])
            for search, own in rows.items():
                parents = search.advance(
                    [step.logits[row, 0] for row in own], [step.attention[row, :, 0] for row in own]
                )
                rows[search] = [own[parent] for parent in parents]
        yield _settle(cursor, rows)


def decode_alone(cursor: Cursor, search: Search) -> Iterator[list[Search]]:
    queue = iter([search])
    return decode_steps(cursor, lambda _: next(queue, None), beam_size=search.beam_size)


def decode_one(cursor: Cursor, search: Search) -> Search:
    return next(filter(None, decode_alone(cursor, search)))[0]


def _prefill(cursor: Cursor, row: int, search: Search) -> int:
    """Feed the prompt and the draft in one step, and keep as much of the draft as the search
    would have chosen. Returns the number of hypotheses left open."""
    cursor.start(row, search.memory)
    draft = search.draft[: search.max_tokens - 1] if search.beam_size == 1 else ()
    tokens = [*search.prompt, *draft]
    predicting = range(len(search.prompt) - 1, len(tokens))
    probes = [] if search.probe is None else [search.probe]
    with stage("prefill", tokens=len(tokens)):
        step = cursor.step(row, [tokens], [*predicting, *probes])
        if probes:
            search.probed = step.logits[0, -1].copy()
        search.prompt_attention = step.attention[
            0, :, : len(search.prompt), : len(search.memory.bias)
        ]
        for index, position in enumerate(predicting):
            search.advance([step.logits[0, index]], [step.attention[0, :, position]])
            if not search.open or index == len(draft) or search.open[0].tokens[-1] != draft[index]:
                cursor.rewind(row, len(draft) - index)
                break
    return len(search.open)


def _settle(cursor: Cursor, rows: dict[Search, list[int]]) -> list[Search]:
    """Give each open hypothesis a row of its own within 0..n, copying as few rows as possible.

    Removes the finished searches and returns them.
    """
    finished = [search for search, own in rows.items() if not own]
    for search in finished:
        del rows[search]
    count = sum(map(len, rows.values()))
    free = sorted(set(range(count)).difference(*rows.values()))
    taken: set[int] = set()
    for own in rows.values():
        for index, row in enumerate(own):
            if row in taken or row >= count:
                own[index] = free.pop()
                cursor.copy_row(row, own[index])
            taken.add(row)
    return finished
