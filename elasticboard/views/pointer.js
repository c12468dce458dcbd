// What needs the pointer's position: tooltips, the rank under it, and dragging to zoom.

function make(name, className, parent, text = "") {
  const element = Object.assign(document.createElement(name), { className, textContent: text })
  parent.append(element)
  return element
}

function rankAt(event) {
  const image = event.target.closest?.("img[data-columns]")
  if (!image) return null
  const box = image.getBoundingClientRect()
  const columns = Number(image.dataset.columns)
  const count = Number(image.dataset.count)
  const column = Math.floor(((event.clientX - box.left) / box.width) * columns)
  const row = Math.floor(((event.clientY - box.top) / box.height) * Math.ceil(count / columns))
  const rank = row * columns + column
  return column >= 0 && column < columns && rank >= 0 && rank < count ? rank : null
}

function showTips(root) {
  const tip = make("div", "tip", root)
  tip.setAttribute("role", "tooltip")
  tip.hidden = true
  const show = (text, x, y) => {
    tip.hidden = !text
    if (!text) return
    tip.textContent = text
    const box = root.getBoundingClientRect()
    const below = y + 18 + tip.offsetHeight < Math.min(innerHeight, box.bottom)
    tip.style.left = `${Math.max(0, Math.min(x - box.left + 12, box.width - tip.offsetWidth - 8))}px`
    tip.style.top = `${y - box.top + (below ? 18 : -tip.offsetHeight - 10)}px`
  }
  root.addEventListener("pointermove", (event) => {
    const rank = rankAt(event)
    const text = rank === null ? event.target.closest("[data-tip]")?.dataset.tip : `Rank ${rank}`
    show(text, event.clientX, event.clientY)
  })
  root.addEventListener("focusin", ({ target }) => {
    const { left, bottom } = target.getBoundingClientRect()
    if (target.matches(":focus-visible")) show(target.dataset.tip, left, bottom - 12)
  })
  for (const name of ["pointerleave", "focusout", "click"]) root.addEventListener(name, () => show(""))
}

function dragToZoom(root, look) {
  root.addEventListener("pointerdown", (down) => {
    const track = down.target.closest(".plot .track")
    if (!track || down.button !== 0) return
    const plot = track.closest(".plot")
    const [start, end] = [Number(plot.dataset.start), Number(plot.dataset.end)]
    const { left, width } = track.getBoundingClientRect()
    const span = (event) =>
      [down.clientX, event.clientX].map((x) => Math.min(width, Math.max(0, x - left))).sort((a, b) => a - b)
    const band = make("div", "band", root)
    const done = new AbortController()
    const listen = (name, action) => addEventListener(name, action, { signal: done.signal })
    done.signal.addEventListener("abort", () => band.remove())
    listen("pointermove", (event) => {
      const [from, to] = span(event)
      const [outer, inner] = [root.getBoundingClientRect(), plot.getBoundingClientRect()]
      band.style.cssText = `left:${left - outer.left + from}px;width:${to - from}px;
        top:${inner.top - outer.top}px;height:${inner.height}px`
    })
    listen("pointercancel", () => done.abort())
    listen("pointerup", (event) => {
      done.abort()
      const [from, to] = span(event)
      if (to - from > 5) look({ zoom: [from, to].map((x) => start + ((end - start) * x) / width) })
    })
  })
  root.addEventListener("dblclick", (event) => event.target.closest(".plot") && look({ zoom: null }))
}
