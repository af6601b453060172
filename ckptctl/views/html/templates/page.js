"use strict";
// The page is complete without this: it only sorts and filters the table, and opens the fold.
const table = document.querySelector(".runs"), controls = document.querySelector(".controls");
const heads = [...table.tHead.rows[0].cells], rows = [...table.tBodies[0].rows];
const [search, only, order, count] = controls.children;
const names = new Intl.Collator(undefined, { numeric: true });
const words = new Map(rows.map(row => [row, `${row.textContent} ${row.dataset.words ?? ""}`.toLowerCase()]));

function size(bytes) {
  const units = ["B", "kB", "MB", "GB", "TB", "PB"];
  let n = 0;
  for (; bytes >= 999.95 && n < units.length - 1; n++) bytes /= 1000;
  return `${bytes.toFixed(n ? 1 : 0)} ${units[n]}`;
}

function filter() {
  const wanted = search.value.toLowerCase().split(/\s+/);
  for (const row of rows) {
    const tagged = !only.value || row.dataset.tags.split(" ").includes(only.value);
    row.hidden = !(tagged && wanted.every(word => words.get(row).includes(word)));
  }
  const shown = rows.filter(row => !row.hidden), all = shown.length === rows.length;
  const bytes = shown.reduce((sum, row) => sum + Number(row.dataset.bytes ?? 0), 0);
  count.value = all ? "" : `${shown.length} of ${rows.length} runs${bytes ? `, ${size(bytes)}` : ""}`;
  if (table.tFoot) table.tFoot.hidden = !all;
}

function sort(column, again) {
  const head = heads[column], now = head.ariaSort;
  const down = again && now ? now === "ascending" : head.classList.contains("n");
  const compare = (a, b) => {
    if (!a || !b) return !b - !a;
    return a.dataset.key ? a.dataset.key - b.dataset.key : names.compare(a.textContent, b.textContent);
  };
  const sorted = [...rows].sort((a, b) => compare(a.cells[column], b.cells[column]) * (down ? -1 : 1));
  table.tBodies[0].append(...sorted);
  for (const other of heads) other.ariaSort = null;
  head.ariaSort = down ? "descending" : "ascending";
  order.value = column;
}

function reveal(id) {
  const target = document.getElementById(id), fold = target?.closest("details");
  if (fold && !fold.open) {
    fold.open = true;
    target.scrollIntoView();
  }
}

heads.forEach((head, column) => {
  const button = document.createElement("button");
  order.add(new Option(`By ${head.textContent.toLowerCase()}`, column));
  button.append(...head.childNodes);
  button.addEventListener("click", () => sort(column, true));
  head.append(button);
});
order.value = 1;
heads[1].ariaSort = "ascending";
order.addEventListener("change", () => sort(Number(order.value), false));
search.addEventListener("input", filter);
only.addEventListener("change", filter);
addEventListener("hashchange", () => reveal(location.hash.slice(1)));
reveal(location.hash.slice(1));
controls.hidden = false;
