// Shows Python's pictures and reports what the user does. Python decides what is allowed.

const SILENT_AFTER = 8000 // ms without a picture; they come every second
const SLOW_AFTER = 1500 // ms without an answer to a click
const TYPING_PAUSE = 150 // ms
const FIRST_REPEAT = 2000 // ms until an inline view says again that it has drawn; it doubles each time
const THEME = "elasticboard-theme"

function followTheme(root, page) {
  const stored = () => {
    try {
      return localStorage.getItem(THEME)
    } catch {
      return null // a sandboxed frame has no storage
    }
  }
  let chosen = page ? stored() : null
  const apply = () => {
    const lab = { true: "light", false: "dark" }[document.body.dataset.jpThemeLight]
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light"
    root.dataset.theme = chosen ?? lab ?? system
    if (page) document.documentElement.style.colorScheme = root.dataset.theme
  }
  const toggle = () => {
    chosen = root.dataset.theme === "dark" ? "light" : "dark"
    apply()
    if (page) localStorage.setItem(THEME, chosen)
  }
  apply()
  return { apply, toggle }
}

function confirmed(root, question, label) {
  const dialog = make("dialog", "", root)
  make("p", "", dialog, question)
  const row = make("div", "row", dialog)
  make("button", "", row, "Cancel").onclick = () => dialog.close()
  make("button", "primary", row, label).onclick = () => dialog.close("yes")
  dialog.showModal()
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove()
      resolve(dialog.returnValue === "yes")
    }
  })
}

function download({ name, text, data }) {
  const bytes = data && Uint8Array.from(atob(data), (letter) => letter.charCodeAt(0))
  const link = document.createElement("a")
  link.href = URL.createObjectURL(new Blob([bytes || text], { type: bytes ? "application/gzip" : "text/csv" }))
  link.download = name
  link.click()
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000)
}

function valueOf(field) {
  if (field.type === "range") return Number(field.value) >= Number(field.max) ? null : Number(field.value)
  if (field.dataset.field === "rank" || field.dataset.field === "round") {
    return field.value === "" ? null : Number(field.value)
  }
  return field.value
}

// Keeps the address equal to the picture. What the user does adds to the history, and Back asks for it again.
function followAddress(open) {
  let asked = false // the next change of the address comes from the user
  let field = null // the field that is being typed into or dragged, which adds only one entry
  let pushedFor = null
  addEventListener("popstate", () => {
    asked = false
    pushedFor = null
    open(Object.fromEntries(new URLSearchParams(location.search)))
  })
  const expect = (continuous) => {
    asked = true
    field = continuous
  }
  const show = (query) => {
    // This also takes the token out of the address bar; a cookie has it by now.
    if (query === location.search) return
    const adds = asked && (field === null || field !== pushedFor)
    history[adds ? "pushState" : "replaceState"](null, "", location.pathname + query)
    if (adds) pushedFor = field
  }
  return { expect, show }
}

export function render({ model, el }) {
  const root = make("div", model.page ? "board page" : "board", el)
  const banner = make("div", "banner", root)
  banner.setAttribute("role", "alert")
  const stage = make("div", "stage", root)
  const figures = model.get_child("figures")
  const wings = make("div", "", root) // where the figures wait while the picture has no slot for them
  wings.hidden = true
  const theme = followTheme(root, model.page)
  const screen = () => stage.firstElementChild?.dataset ?? {}
  let lastUpdate = performance.now()
  let sent = model.handled
  let answered = model.page // an inline view gets nothing until the kernel has heard that it is drawn
  let waitingSince = null
  let postponed = null

  const send = (message) => {
    waitingSince ??= performance.now()
    sent = Math.max(sent + 1, Date.now()) // so that a reloaded notebook never repeats a number
    model.send_msg({ ...message, number: sent })
  }
  const open = (query) => {
    postponed = null
    root.getRootNode().activeElement?.blur() // a field that has the focus keeps its text
    send({ type: "open", query })
  }
  const address = model.page ? followAddress(open) : null
  const look = (changes, continuous = null) => {
    address?.expect(continuous)
    send({ type: "look", changes })
  }

  const watchLink = () => {
    const silent = performance.now() - lastUpdate > SILENT_AFTER && !("settled" in screen())
    const slow = waitingSince !== null && performance.now() - waitingSince > SLOW_AFTER
    const other = model.page ? "server" : "kernel"
    const since = new Date(Date.now() - (performance.now() - lastUpdate)).toLocaleTimeString()
    const cure = model.page ? "Reload the page once it is back." : "Run the cell again."
    const busy = "The kernel is busy. Clicks wait for it, and a command that comes late is refused."
    const unanswered =
      "This picture is old. It goes live when the kernel is free; if the kernel was restarted, run the cell again."
    let text = slow ? (model.page ? "Waiting for the server…" : busy) : ""
    if (silent) text = `Disconnected: no word from the ${other} since ${since}, so this picture is old. ${cure}`
    if (silent && !answered) text = unanswered
    if (banner.textContent !== text) banner.textContent = text
    root.classList.toggle("disconnected", silent)
    theme.apply()
  }

  const draw = () => {
    patch(stage, model.html || '<p class="empty loading">Reading the log…</p>')
    const slot = stage.querySelector("[data-charts]") ?? wings
    if (figures.parentNode !== slot) slot.append(figures)
    showAddress()
  }

  const showAddress = () => {
    const { query, title } = screen()
    if (!address || query === undefined) return
    if (model.handled >= sent) address.show(query && `?${query}`)
    document.title = title
  }

  const press = async (button) => {
    const field = (name) => button.closest(".row")?.querySelector(`[name=${name}]`)
    for (const input of ["count", "rank", "steps"].map(field)) {
      if (input && !(input.value && input.reportValidity())) return input.focus()
    }
    // Read before the question: the answer is about the job and the round that were on the screen.
    const { job, round } = screen()
    const values = {
      node: button.dataset.node ?? field("node")?.value ?? "",
      count: Number(field("count")?.value ?? 0),
      scenario: field("scenario")?.value,
    }
    const question = button.dataset.confirm?.replace(/\{(\w+)\}/g, (_, name) => values[name])
    if (question && !(await confirmed(root, question, button.textContent))) return
    button.setAttribute("aria-busy", "true")
    if ("scenario" in button.dataset) {
      address?.expect(null)
      return send({ type: "start", scenario: values.scenario })
    }
    // Python's own time at the last picture, plus the time since: this machine's clock plays no part.
    const issued = model.beat + (performance.now() - lastUpdate) / 1000
    const { node, count } = values
    const profile = field("steps") && { ranks: [Number(field("rank").value)], steps: Number(field("steps").value) }
    send({ type: "press", verb: button.dataset.verb, job, round: Number(round), issued, node, count, ...profile })
  }

  root.addEventListener("click", (event) => {
    const rank = rankAt(event)
    if (rank !== null) return look({ view: "ranks", rank })
    const target = event.target.closest("button, [data-set]")
    if (!target || target.ariaDisabled === "true" || target.ariaBusy === "true") return
    if (target.dataset.set) look(JSON.parse(target.dataset.set))
    else if ("verb" in target.dataset || "scenario" in target.dataset) press(target)
    else if ("export" in target.dataset) send({ type: "export" })
    else if ("trace" in target.dataset) send({ type: "trace", name: target.dataset.trace })
    else if ("themeSwitch" in target.dataset) theme.toggle()
  })

  // While an answer is due, only the latest value waits: a dragged slider must not queue every position.
  let typing
  let continuous = null
  const flush = () => {
    if (postponed && waitingSince === null) {
      look(postponed, continuous)
      postponed = null
    }
  }
  root.addEventListener("input", ({ target }) => {
    if (!target.dataset.field) return
    postponed = { ...postponed, [target.dataset.field]: valueOf(target) }
    continuous = target.matches("select") ? null : target.dataset.field
    clearTimeout(typing)
    typing = setTimeout(flush, target.matches("select, [type=range]") ? 0 : TYPING_PAUSE)
  })
  root.addEventListener("pointerdown", ({ target }) => {
    if (target.type !== "range") return
    target.held = true
    for (const name of ["pointerup", "pointercancel"]) {
      addEventListener(name, () => (target.held = false), { once: true })
    }
  })
  // JupyterLab takes plain keys as commands, and cannot see that a field in here has the focus.
  root.dataset.lmSuppressShortcuts = "true"
  el.getRootNode().host?.setAttribute("data-lm-suppress-shortcuts", "true")

  // Bokeh has zoomed already. Python hears of it in order to send finer data, and the address is left alone.
  root.addEventListener("curveszoomed", ({ detail }) => {
    postponed = { ...postponed, span: detail, dragged: true }
    continuous = "span"
    clearTimeout(typing)
    typing = setTimeout(flush, TYPING_PAUSE)
  })
  showTips(root)
  dragToZoom(root, look)
  model.on("html", draw)
  model.on("beat", () => {
    lastUpdate = performance.now()
    answered = true
    watchLink()
  })
  model.on("handled", () => {
    sent = Math.max(sent, model.handled)
    if (model.handled < sent) return
    waitingSince = null
    for (const button of root.querySelectorAll("[aria-busy]")) button.removeAttribute("aria-busy")
    watchLink()
    showAddress()
    flush()
  })
  model.on("msg:custom", download)
  const timer = setInterval(watchLink, 500)
  let repeat
  // It is repeated because the kernel may not be connected yet, as after a reload.
  const sayDrawn = (pause) => {
    if (answered) return
    sent = Math.max(sent + 1, Date.now())
    model.send_msg({ type: "drawn", number: sent })
    repeat = setTimeout(sayDrawn, pause, 2 * pause)
  }
  model.on("remove", () => {
    clearInterval(timer)
    clearTimeout(repeat)
  })
  draw()
  if (!model.page) {
    document.getElementById(model.still)?.remove()
    sayDrawn(FIRST_REPEAT)
  }
}
