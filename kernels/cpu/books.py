"""Applies a batch's levels to their books, and answers what the features ask of each step's book."""

from warptape.kernels.native.addresses import (
    bytes_at,
    floats_at,
    integers,
    ints_at,
    longs_at,
    record_of,
    step_at,
)
from warptape.kernels.native.jit import kernel
from warptape.kernels.native.pointers import at
from warptape.kernels.native.stages import FINISHED
from warptape.kernels.primitives.book import answer_queries, apply_level
from warptape.kernels.records import OF_LEVEL

BOOKS = integers(
    "steps",
    "step_slots",
    "edges",
    "book_addresses",
    "no_book",
    "queries",
    "query_count",
    "ports",
    "port_count",
    "faults",
)
books_at = record_of(BOOKS)


@kernel
def run_books(books_address: int, step_count: int) -> int:
    books = books_at(books_address, 0)
    no_book, queries = floats_at(books.no_book), floats_at(books.queries)
    slots, first_slot, stop_slot = (
        ints_at(books.step_slots),
        longs_at(books.edges)[0],
        longs_at(books.edges)[1],
    )
    for index in range(step_count):
        if not first_slot <= slots[index] < stop_slot:
            continue
        step = step_at(books.steps, index)
        book = floats_at(longs_at(books.book_addresses)[step.instrument] or books.no_book)
        if step.marks & OF_LEVEL:
            bytes_at(books.faults)[index] = apply_level(book, step)
        if books.query_count:
            ports = at(floats_at(books.ports), index * books.port_count)
            answer_queries(book, no_book, step, queries, books.query_count, ports)
    return FINISHED
