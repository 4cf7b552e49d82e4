// A table of clauses is one tab stop. The arrow keys, Home, End, Page Up and Page Down move within it.

const ROWS_IN_A_PAGE = 10;

function makeGrid(table) {
  const stopOf = (cell) => cell.querySelector("a") ?? cell;
  const rows = [...table.tBodies[0].rows].map((row) => [...row.querySelectorAll("td")].map(stopOf));
  if (!rows.length) return;
  const clamp = (index, items) => items[Math.min(Math.max(index, 0), items.length - 1)];
  let current = table.querySelector("tbody a") ?? rows[0][0];
  for (const stop of rows.flat()) stop.tabIndex = stop === current ? 0 : -1;
  table.setAttribute("role", "grid");
  table.closest(".scroll").tabIndex = -1;

  table.addEventListener("focusin", ({ target }) => {
    current.tabIndex = -1;
    current = target;
    current.tabIndex = 0;
  });
  table.addEventListener("keydown", (event) => {
    if (event.altKey || event.metaKey) return; // with an arrow, these are the browser's Back and Forward
    const y = rows.findIndex((row) => row.includes(current));
    const x = rows[y].indexOf(current);
    const place = {
      ArrowUp: [y - 1, x],
      ArrowDown: [y + 1, x],
      ArrowLeft: [y, x - 1],
      ArrowRight: [y, x + 1],
      PageUp: [y - ROWS_IN_A_PAGE, x],
      PageDown: [y + ROWS_IN_A_PAGE, x],
      Home: [event.ctrlKey ? 0 : y, 0],
      End: [event.ctrlKey ? Infinity : y, Infinity],
    }[event.key];
    if (!place) return;
    event.preventDefault();
    const next = clamp(place[1], clamp(place[0], rows));
    next.focus({ preventScroll: true });
    next.scrollIntoView({ block: "nearest", inline: "nearest" });
  });
}

document.querySelectorAll("table.matrix").forEach(makeGrid);
