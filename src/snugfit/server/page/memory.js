// The memory panel: a bar for each device of the plan, rank by rank.

import { addElement, byId } from "./dom.js";

const KINDS = { weights: "weights", vision: "vision", cache: "KV cache", scratch: "process and scratch" };

export function showMemory(plan) {
  const panel = byId("memory");
  panel.replaceChildren();
  plan.ranks.forEach((devices, rank) => {
    if (plan.ranks.length > 1) addElement(panel, "h2", "", `Rank ${rank}`);
    for (const device of devices) {
      if (device.total_bytes || device.name !== "disk") addDevice(panel, device);
    }
  });
}

function addDevice(panel, device) {
  const title = `${device.name}: ${formatSize(device.total_bytes)} of ${formatSize(device.budget_bytes)}`;
  const row = addElement(panel, "div", "device", title);
  const bar = addElement(row, "div", "bar");
  for (const [kind, label] of Object.entries(KINDS)) {
    const bytes = device[`${kind}_bytes`];
    if (!bytes) continue;
    const segment = addElement(bar, "i", kind);
    segment.style.width = `${(100 * bytes) / Math.max(device.budget_bytes, device.total_bytes)}%`;
    addElement(row, "span", `legend ${kind}`, `${label} ${formatSize(bytes)}`);
    row.append(" ");
  }
  if (device.experts) {
    const count = device.experts.toLocaleString("en");
    addElement(row, "div", "experts", `Routed experts: ${count}, ${formatSize(device.experts_bytes)} of the weights`);
  }
}

function formatSize(bytes) {
  if (bytes >= 2 ** 30) return `${(bytes / 2 ** 30).toFixed(2)} GiB`;
  return `${(bytes / 2 ** 20).toFixed(1)} MiB`;
}
