// Goes into the SVG flamegraph, and mends the search of the script that inferno puts there.
(() => {
  /**
   * @type {{
   *   search: (pattern: string) => void, zoom: (box: Element) => void, unzoom: () => void,
   *   reset_search: () => void, searching: number,
   * }}
   */
  const inferno = /** @type {any} */ (globalThis);
  const { search, zoom, unzoom } = inferno;
  let pattern = '';

  /**
   * A label has parentheses in it, so text that some box has is not taken as a regular expression.
   * @param {string} term
   */
  function patternFor(term) {
    const shown = term.trim().replace(/\.\.$/, '');
    const literal = shown.replace(/[\\^$.*+?()[\]{}|]/g, '\\$&');
    const titles = [...document.querySelectorAll('#frames title')];
    if (titles.some((title) => title.textContent?.includes(shown))) return literal;
    try {
      return new RegExp(term).source;
    } catch {
      return literal;
    }
  }

  function searchAgain() {
    inferno.reset_search();
    const share = document.getElementById('matched')?.firstChild;
    if (share) share.nodeValue = 'Matched: 0%';
    search(pattern);
  }

  inferno.search = (term) => {
    pattern = patternFor(term);
    searchAgain();
  };
  inferno.zoom = (box) => {
    zoom(box);
    if (inferno.searching) searchAgain();
  };
  inferno.unzoom = () => {
    unzoom();
    if (inferno.searching) searchAgain();
  };
})();
