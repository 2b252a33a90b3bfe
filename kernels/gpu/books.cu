// One thread keeps each instrument's book: changes to one book are serial, so the gain is across books.
extern "C" __global__ void run_books(const __grid_constant__ Batch batch) {
  double no_book[QUOTE_BOOK_WORDS] = {};
  for (int group = first_group(); group < batch.group_count; group += gridDim.x * blockDim.x) {
    const int first = batch.starts[group], stop = batch.starts[group + 1];
    double* book = batch.books[batch.steps[first].instrument];
    if (!book && !batch.query_count) continue;
    for (int place = first; place < stop; ++place) {
      Step step = read_step(batch, place);
      const long long origin = batch.origins[place];
      if (step.moves & (BOOK_LEVEL | BOOK_MESSAGE)) {
        batch.book_faults[origin] = apply_level(book, step);
        if (step.moves & BOOK_MESSAGE) batch.steps[place] = step;
      }
      if (batch.query_count)
        answer_queries(book ? book : no_book, no_book, step, batch.queries, batch.query_count,
                       batch.ports + origin * batch.port_count);
    }
  }
}
