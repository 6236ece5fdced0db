// Where the data comes from: the service, or the rows that a report holds. Both answer alike.

const embedded = JSON.parse(byId("data").textContent);
const isReport = embedded.rows !== null;
// Stands for the best built-in kernel of each problem.
const AUTO = embedded.auto_kernel;
const PATIENCE_SECONDS = 60;

function passingError(message) {
  return Object.assign(new Error(message), { mayPass: true });
}

async function get(route, query = {}, { reviver, unwanted } = {}) {
  let reply, text;
  try {
    const signal = AbortSignal.any([AbortSignal.timeout(1000 * PATIENCE_SECONDS), unwanted].filter(Boolean));
    reply = await fetch(`v1/${route}?${encoded(query)}`, { signal, headers: authorization() });
    text = await reply.text();
  } catch (error) {
    const cause = error.name === "TimeoutError" ? `did not answer in ${PATIENCE_SECONDS} s` : "cannot be reached";
    throw passingError(`The service ${cause}.`);
  }
  let body;
  try {
    body = JSON.parse(text, reviver);
  } catch {
    throw passingError(`The service did not answer. Something on the way to it sent HTTP ${reply.status} instead.`);
  }
  if (reply.ok) return body;
  const cause = typeof body?.detail === "string" ? body.detail : "no cause was given";
  if (reply.status < 500 && reply.status !== 429) throw Object.assign(new Error(cause), { status: reply.status });
  throw passingError(`The service cannot answer now (HTTP ${reply.status}): ${cause}.`);
}

function browse(route, query, unwanted) {
  return get(route, { ...query, shipped: isShippedOnly }, { unwanted });
}

const service = {
  async devices() {
    const orShipped = (error) => {
      if (![401, 403].includes(error.status)) throw error;
      showShippedOnly(error);
      return browse("device-names");
    };
    return (await get("device-names").catch(orShipped)).devices;
  },
  kernels: async (device, snapshot) => unique([...(await browse("kernels", { device, snapshot })).kernels, AUTO]),
  snapshots: async () => (isShippedOnly ? [] : (await get("snapshots")).snapshots),
  savings: async (snapshot) => (await get("savings", { snapshot })).kernels,
  problems: (query, unwanted) => browse("problems", query, unwanted),
  detail: (question, unwanted) => browse("detail", question, unwanted),
};

function unique(values) {
  return [...new Set(values)];
}

function sumOf(items, value) {
  return items.reduce((sum, item) => sum + value(item), 0);
}

function isBuiltIn(kernel) {
  return kernel === AUTO || embedded.built_in.includes(kernel.replace(/^replayed:/, ""));
}

// Equal for two spellings of one problem.
function problemKey({ op, params, m, n, k, batch, dtype, out_dtype: output, layout, ...layer }) {
  if (op) {
    try {
      return JSON.stringify([op, Object.entries(JSON.parse(params)).sort()]);
    } catch {
      return null;
    }
  }
  const type = dtype || "bf16";
  const extras = LAYER_FIELDS.map((name) => layer[name] ?? "");
  return [+m, +n, +k, +batch || 1, type, output || defaultOutput(type, layer.scales), layout || "nt", ...extras].join();
}

function defaultOutput(type, scales) {
  return scales ? "bf16" : embedded.default_outputs[type];
}

function isSameProblem({ query, layer }, fields) {
  return problemKey(fields.op ? query : (layer ?? query)) === problemKey(fields);
}

function summaryOf(rows) {
  const speedups = rows.map((row) => row.races_vendor && row.speedup).filter(Boolean);
  const logarithm = sumOf(speedups, Math.log) / speedups.length;
  return {
    compared: speedups.length,
    speedup: speedups.length ? Math.exp(logarithm) : null,
    vendor_wins: speedups.filter((speedup) => speedup < 1).length,
    stale: rows.filter((row) => row.stale).length,
    failed: rows.filter((row) => !row.time_us).length,
  };
}

function reportRows(device, kernel) {
  const isAsked = (row) => (kernel === AUTO ? row.auto_place : !kernel || row.kernel === kernel);
  const place = (row) => (kernel === AUTO ? row.auto_place : isBuiltIn(row.kernel));
  return embedded.rows.filter((row) => row.device === device && isAsked(row)).sort((a, b) => place(a) - place(b));
}

// The choice of the best is offered only where it differs from the default kernel.
function reportKernels(device) {
  const isContested = reportRows(device, AUTO).some((row) => row.kernel !== embedded.default_kernel);
  return unique([...reportRows(device).map((row) => row.kernel), ...(isContested ? [AUTO] : [])]);
}

const report = {
  devices: async () =>
    unique(embedded.rows.map((row) => row.device)).map((name) => ({
      name,
      measured: true,
      has_own_kernels: embedded.savings.some((kernel) => kernel.device === name && kernel.is_own),
    })),
  savings: async () => embedded.savings,
  kernels: async (device) => reportKernels(device),
  snapshots: async () => [],
  async problems({ device, kernel, search = "", sort, descending, offset = 0, limit }) {
    const words = search.toLowerCase().split(/\s+/);
    const rows = reportRows(device, kernel).filter((row) =>
      words.every((word) => `${row.kernel} ${row.label}`.toLowerCase().includes(word)),
    );
    if (sort) rows.sort((a, b) => !a[sort] - !b[sort] || (descending ? -1 : 1) * (a[sort] - b[sort]) || 0);
    return { matches: rows.length, summary: summaryOf(rows), rows: rows.slice(offset, offset + limit) };
  },
  async detail(question) {
    if (!problemKey(question)) throw new Error("The parameters must be a JSON object.");
    const row = reportRows(question.device, question.kernel).find((row) => isSameProblem(row, question));
    if (!row) throw new Error("This report has no measurement of that problem.");
    return row.detail;
  },
};

const source = isReport ? report : service;
