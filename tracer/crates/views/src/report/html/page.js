// The report's theme switch and its flamegraphs' zoom.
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

for (const graph of document.querySelectorAll('.flame')) {
  graph.addEventListener('click', ({ target }) => {
    if (target instanceof HTMLButtonElement && target.parentElement) zoom(graph, target.parentElement);
  });
  graph.addEventListener('mouseover', ({ target }) => {
    const caption = graph.nextElementSibling;
    if (target instanceof HTMLButtonElement && caption) caption.textContent = target.title;
  });
}
