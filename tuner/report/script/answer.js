// The answer to the question, with a snippet that uses it.

async function detailView(question, unwanted) {
  const detail = await source.detail(question, unwanted);
  document.title = `${detail.label} on ${detail.device} · gemmtune`;
  return [
    detail.is_degraded && notice("The database is unreachable, so a measurement in it may have been missed.", "bad"),
    detail.is_replayed && notice("These times were replayed from a recording, not measured."),
    node("section", { id: "answer", className: detail.timed ? "card" : "card wide" }, ...answerParts(detail, question)),
    ...configCards(detail),
  ];
}

function subjectLine({ device, kernel }) {
  return paragraph("soft", "Kernel ", node("code", {}, kernel), " on ", node("code", {}, device));
}

function answerParts(detail, question) {
  const { answer, label } = detail;
  if (!answer) {
    const title = heading(spaced(label), badge("no config works", "bad"));
    return [title, subjectLine(detail), ...detail.notes.map((note) => notice(note))];
  }
  const isMeasured = answer.source === "measured";
  const isSlower = answer.speedup !== null && answer.speedup < 1;
  return [
    heading(spaced(label), badge(answer.source, isMeasured ? "good" : "doubt"), answer.stale && badge("stale", "doubt"), answer.borrowed_from && badge("borrowed", "doubt")),
    subjectLine(detail),
    figures(
      ["Best config", microseconds(answer.time_us)],
      [answer.launch ? "As written" : answer.races_vendor ? "Vendor library" : "Default config", microseconds(answer.baseline_us)],
      [answer.launch ? "Gain" : "Speed-up", answer.speedup && node("span", { className: isSlower ? "bad" : "good" }, speedupText(answer.speedup))],
      ["TFLOP/s", decimal(answer.tflops)],
      ["Share of the time", percent(answer.share)],
    ),
    paragraph("", node("code", {}, configText(answer))),
    paragraph(
      isMeasured ? "soft small" : "doubt",
      `${answer.basis[0].toUpperCase()}${spaced(answer.basis.slice(1))}. Triton ${answer.triton}. `,
      answer.snapshot && `Snapshot ${answer.snapshot}. `,
      answer.nearest && problemLink({ ...detail, ...answer.nearest, device: answer.borrowed_from ?? detail.device }, ["See that problem."]),
    ),
    answer.launch ? paragraph("soft small", launchRule(answer.launch)) : baselineVerdict(answer, detail.kernel),
    answer.faster_kernel &&
      paragraph("notice doubt", `The ${answer.faster_kernel} kernel measured faster than this one. `, link({ kernel: AUTO }, "See it.")),
    answer.stale && notice("Stale: measured with another version of Triton or of the kernel."),
    !isMeasured && detail.failed > 0 && notice("No config that was tried on this problem works.", "bad"),
    ...answer.warnings.map((warning) => notice(warning)),
    answer.hint && paragraph("soft small", "Its line for a hint file:"),
    codeBlock(answer.hint ?? answer.snippet),
    !isReport && !answer.snapshot && !answer.hint && (!isMeasured || answer.stale) && tuningRequest({ ...question, ...NO_PROBLEM, ...detail.query }),
  ];
}

function launchRule({ samples }) {
  const mean = samples > 1 ? `The gain is the mean of ${samples} sampled calls, and the times are of one. ` : "";
  return `${mean}Options win only if they gain 3%, and lose on no sampled call.`;
}

// Where it was timed and lost, the speed-up says so.
function baselineVerdict({ speedup, source, races_vendor: racesVendor, prefer_vendor: isPreferred, vendor_has_kernel: hasKernel, hint }, kernel) {
  if (!racesVendor) return speedup && speedup < 1 && notice("The default config is faster than this one on this problem.");
  if (speedup) return speedup < 1 && notice("The vendor library is faster than this kernel on this problem.");
  if (isPreferred) return notice("Prefer the vendor library until this problem is tuned.");
  if (hasKernel === false) return notice("Use this config: the vendor library has no kernel for this problem on this card.", "good");
  if (!hasKernel) return null;
  if (hint || source === "measured" || !isBuiltIn(kernel)) return notice("The vendor library was not timed against this config.", "soft");
  return notice("Use this config: measurements of similar problems suggest that it beats the vendor library.", "good");
}

// Browsing is not demand, so a question asked here counts as a miss only on request.
function tuningRequest(question) {
  const button = node("button", { type: "button" }, "Ask for it to be tuned");
  button.onclick = async () => {
    button.disabled = true;
    const done = () => node("span", {}, "Asked. See the ", link({ view: "misses" }, "misses"), ".");
    button.replaceWith(await get("best", question).then(done, errorNotice));
  };
  return node("div", {}, button);
}
