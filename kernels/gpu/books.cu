// One thread keeps each instrument's book: changes to one book are serial, so the gain is across books.
extern "C" __global__ void run_books(const __grid_constant__ Batch batch) {
  double no_book[QUOTE_BOOK_WORDS] = {};
  for (int group = first_group(); group < batch.group_count; group += gridDim.y * BLOCK_THREADS) {
    const int first = batch.starts[group], stop = batch.starts[group + 1];
    double* book = batch.books[batch.steps[first].instrument];
    if (!book && !batch.query_count) continue;
    for (int place = first; place < stop; ++place) {
      Step step = read_step(batch, place);
      if (step.moves & (BOOK_LEVEL | BOOK_MESSAGE)) {
        const int faults = apply_level(book, step);
        if (step.moves & BOOK_MESSAGE) batch.steps[place] = step, batch.book_faults[batch.origins[place]] = faults;
      }
      if (batch.query_count)
        answer_queries(book ? book : no_book, no_book, step, batch.queries, batch.query_count,
                       ports_of(batch, place));
    }
  }
}
