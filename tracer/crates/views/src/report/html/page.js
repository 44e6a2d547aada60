// The report's theme switch, the filter of its exposures, and its flamegraphs' zoom and search.
const page = document.documentElement;

document.getElementById('theme')?.addEventListener('click', () => {
  const system = matchMedia('(prefers-color-scheme: dark)').matches ? 'dark' : 'light';
  page.dataset.theme = (page.dataset.theme ?? system) === 'dark' ? 'light' : 'dark';
});

/**
 * Widens a box and those above it, and hides their siblings.
 * @param {Element} graph
 * @param {Element} box
 */
function zoom(graph, box) {
  for (const marked of graph.querySelectorAll('.zoomed, .above')) marked.className = '';
  box.className = 'zoomed';
  for (let above = box.parentElement; above && above !== graph; above = above.parentElement) {
    above.className = 'above';
  }
}

/**
 * Marks the boxes whose names have the term, and says what share of the zoomed box they cover.
 * @param {Element} graph
 * @param {string} term
 */
function search(graph, term) {
  const wanted = term.trim().toLowerCase();
  /** @type {(box: Element) => number} */
  const totalOf = (box) => Number(box.firstElementChild?.getAttribute('data-total'));
  /** @type {(box: Element) => number} */
  const matchedIn = (box) => {
    const [label, ...children] = box.children;
    return label.classList.contains('match') ? totalOf(box) : children.reduce((sum, child) => sum + matchedIn(child), 0);
  };
  for (const label of graph.querySelectorAll('button')) {
    label.classList.toggle('match', wanted !== '' && (label.textContent ?? '').toLowerCase().includes(wanted));
  }
  const shown = graph.querySelector('.zoomed') ?? graph.children[0];
  return wanted && `${((100 * matchedIn(shown)) / totalOf(shown)).toFixed(1)}% match`;
}

for (const figure of document.querySelectorAll('.graph')) {
  const [graph, caption] = [figure.querySelector('.flame'), figure.querySelector('.hovered')];
  const [input, output] = [figure.querySelector('input'), figure.querySelector('output')];
  if (!graph || !caption || !input || !output) continue;
  const update = () => (output.value = search(graph, input.value));
  input.addEventListener('input', update);
  figure.querySelector('.reset')?.addEventListener('click', () => {
    input.value = '';
    zoom(graph, graph.children[0]);
    update();
  });
  graph.addEventListener('click', ({ target }) => {
    if (target instanceof HTMLButtonElement && target.parentElement) zoom(graph, target.parentElement);
    update();
  });
  graph.addEventListener('mouseover', ({ target }) => {
    if (target instanceof HTMLButtonElement) caption.textContent = target.title;
  });
}

/**
 * Shows the first rows that have all the filter's words, and more as the list is scrolled. A browser
 * takes seconds to lay out thousands of rows.
 * @param {HTMLInputElement} filter
 * @param {Element} list
 * @param {HTMLTableSectionElement} body
 * @param {Element} counter
 */
function filterExposures(filter, list, body, counter) {
  const PAGE_ROWS = 200;
  const rows = [...body.rows].map((row) => ({ row, text: [...row.cells].map((cell) => cell.textContent).join(' ').toLowerCase() }));
  let matches = rows;
  const showMore = () => body.append(...matches.slice(body.rows.length, body.rows.length + PAGE_ROWS).map(({ row }) => row));
  const update = () => {
    const words = filter.value.toLowerCase().split(' ');
    matches = rows.filter(({ text }) => words.every((word) => text.includes(word)));
    counter.textContent = `${matches.length} of ${rows.length}`;
    body.replaceChildren();
    showMore();
  };
  filter.addEventListener('input', update);
  list.addEventListener('scroll', () => list.scrollTop + 2 * list.clientHeight > list.scrollHeight && showMore());
  update();
}

const [filter, counter] = ['exposure-filter', 'exposure-count'].map((id) => document.getElementById(id));
const list = document.querySelector('#exposure-list .scroll');
const body = list?.querySelector('tbody');
if (filter instanceof HTMLInputElement && list && body && counter) filterExposures(filter, list, body, counter);
