// The list of measured problems, which the source searches, sorts and pages.

const PAGE_ROWS = 50;
const TYPING_PAUSE_MS = 200;

function setUpProblems() {
  let timer;
  byId("search").oninput = ({ target }) => {
    amend({ search: target.value, page: "" });
    clearTimeout(timer);
    timer = setTimeout(() => showProblems(address()), TYPING_PAUSE_MS);
  };
  byId("all-kernels").onchange = ({ target }) => go({ all: target.checked ? "1" : "", page: "" });
}

function showProblems(fields) {
  byId("search").value = fields.search ?? "";
  byId("all-kernels").checked = Boolean(fields.all);
  return show("problems", (unwanted) => problemsView(fields, unwanted));
}

async function problemsView(fields, unwanted) {
  const { device, search = "", sort = "" } = fields;
  const page = Math.max(parseInt(fields.page) || 1, 1);
  const query = {
    device,
    triton: fields.triton,
    snapshot: fields.snapshot,
    kernel: fields.all ? "" : fields.kernel,
    search,
    sort: sort.replace(/^-/, ""),
    descending: sort.startsWith("-"),
    offset: (page - 1) * PAGE_ROWS,
    limit: PAGE_ROWS,
  };
  const { matches, summary, rows } = await source.problems(query, unwanted).catch((error) => {
    // A sort that was refused must not refuse every later search too.
    if (sort && !error.mayPass) amend({ sort: "" });
    throw error;
  });
  if (!matches) {
    const scope = fields.all ? device : `${device} with ${fields.kernel}`;
    return [paragraph("soft", search ? `No problem on ${scope} matches the search.` : `Nothing was measured on ${scope}.`)];
  }
  const isCurrent = (row) => askedKernel(row, fields) === fields.kernel && isSameProblem(row, fields);
  return [
    node("p", { id: "summary", className: "soft" }, summaryText(matches, summary)),
    table(problemColumns(rows, fields, summary !== null), rows, { isCurrent }),
    (matches > PAGE_ROWS || page > 1) && pager(page, Math.ceil(matches / PAGE_ROWS)),
  ];
}

// In the list of each problem's best kernel, a link goes on asking for the best.
function askedKernel(row, { kernel, all }) {
  return kernel === AUTO && !all ? AUTO : row.kernel;
}

function summaryText(matches, summary) {
  if (!summary) return `${counted(matches, "problem")}. Narrow the search to sort them or to sum them up.`;
  const { compared, speedup, vendor_wins: vendorWins, stale, failed } = summary;
  const parts = [
    counted(matches, "problem"),
    compared && `${decimal(speedup, 3)}× the vendor library's speed (geometric mean of ${decimal(compared, 0)})`,
    compared && `the vendor wins ${decimal(vendorWins, 0)}`,
    stale && `${decimal(stale, 0)} stale`,
    failed && `${decimal(failed, 0)} with no config that works`,
  ];
  return parts.filter(Boolean).join(" · ");
}

// Problems of one operation share most of their parameters, so those that differ stand out.
function contrasted(row, rows) {
  const wordsOf = ({ label }) => spaced(label).split(" ");
  const peers = rows.filter((other) => other.kernel === row.kernel);
  const isMixed = peers.some((other) => other.query.op !== row.query.op);
  if (!row.query.op || peers.length < 2 || isMixed) return [spaced(row.label)];
  const isShared = (word) => peers.every((other) => wordsOf(other).includes(word));
  return wordsOf(row).flatMap((word) => [isShared(word) ? node("span", { className: "soft" }, word) : node("b", {}, word), " "]);
}

function problemColumns(rows, fields, maySort) {
  const { sort, all, kernel } = fields;
  const sortable = (name, title, className, cell = (row) => decimal(row[name])) => {
    const [ariaSort, arrow] = { [name]: ["ascending", " ↑"], [`-${name}`]: ["descending", " ↓"] }[sort] ?? [null, ""];
    const next = { ascending: `-${name}`, descending: "" }[ariaSort] ?? name;
    const control = maySort ? link({ sort: next, page: "" }, title, arrow || " ↕") : title;
    return rows.some((row) => row[name]) && { title: control, ariaSort, className: `number ${className}`, cell };
  };
  const problem = (row) => [
    problemLink({ ...row, kernel: askedKernel(row, fields) }, contrasted(row, rows)),
    row.wrong > 0 && [" ", badge(counted(row.wrong, "wrong config"), "bad")],
    row.stale && [" ", badge("stale", "doubt")],
    !row.time_us && [" ", badge("no config works", "bad")],
    row.unchecked?.length > 0 && [" ", badge("not checked", "doubt")],
    row.launch && node("small", { className: "soft" }, breakable(row.launch.site)),
    (all || kernel === AUTO) && node("small", { className: "soft" }, row.kernel),
  ].flat();
  const speedup = (row) => {
    if (!row.speedup) return "";
    const text = speedupText(row.speedup);
    if (row.launch) return [node("small", { className: "lead soft" }, "over as written "), text];
    const loss = row.races_vendor ? "vendor wins " : "default wins ";
    return row.speedup < 1 ? node("span", { className: "bad" }, node("small", { className: "lead" }, loss), text) : text;
  };
  return [
    { title: "Problem", className: "text roomy", cell: problem },
    sortable("share", "Share", "", (row) => percent(row.share)),
    sortable("speedup", "Speed-up", "", speedup),
    sortable("time_us", "µs", ""),
    sortable("baseline_us", rows.some((row) => row.baseline_us && !row.races_vendor) ? "Baseline µs" : "Vendor µs", "optional"),
    sortable("tflops", "TFLOP/s", "optional"),
    { title: "Best config", className: "text optional", cell: (row) => row.time_us && node("code", {}, configText(row)) },
  ].filter(Boolean);
}

function pager(page, pages) {
  // Only the list is drawn again, so that its head stays where it was scrolled to.
  const open = async (to) => {
    history.pushState(null, "", addressWith({ page: String(to) }));
    await showProblems(address());
    byId("list").scrollIntoView();
    byId("list").focus({ preventScroll: true });
  };
  const turn = (text, to) => node("button", { type: "button", disabled: to < 1 || to > pages, onclick: () => open(to) }, text);
  const place = node("span", { className: "soft" }, `Page ${decimal(page, 0)} of ${decimal(pages, 0)}`);
  return node("div", { className: "pager" }, turn("Previous", Math.min(page - 1, pages)), place, turn("Next", page + 1));
}
