"""The report page's style sheet."""

STYLE = """
:root { color-scheme: light dark; --page: #f6f7f9; --card: #fff; --ink: #1c2128; --dim: #59636e;
  --line: #dde1e6; --red: #b3261e; --amber: #7d5700; --green: #17692f; }
@media (prefers-color-scheme: dark) {
  :root { --page: #14171c; --card: #1d2229; --ink: #e4e8ed; --dim: #9aa5b1;
    --line: #343c47; --red: #ff9188; --amber: #e9bd54; --green: #6fd38a; }
}
* { box-sizing: border-box; }
body { max-width: 78rem; margin: 0 auto; padding: 1.25rem 1.5rem 3rem; background: var(--page);
  color: var(--ink); font: 14px/1.45 system-ui, sans-serif; }
header { display: flex; flex-wrap: wrap; gap: .5rem 2rem; align-items: center;
  justify-content: space-between; }
header p { margin: 0; color: var(--dim); }
h1 { margin: 0; font-size: 1.4rem; }
h2 { margin: 1.25rem 0 .5rem; font-size: 1rem; }
h3 { margin: 0 0 .6rem; color: var(--red); font-size: .9rem; overflow-wrap: anywhere; }
h3, pre, tbody th, b { font-family: ui-monospace, Menlo, Consolas, monospace; }
.card { margin: 0 0 .75rem; overflow-x: auto; background: var(--card); border: 1px solid var(--line);
  border-radius: 8px; }
table { width: 100%; border-collapse: collapse; }
th, td { padding: .3rem .9rem; text-align: left; white-space: nowrap; }
thead th { padding-block: .45rem; color: var(--dim); font-weight: 600; }
tbody tr { border-top: 1px solid var(--line); }
.chip { display: inline-block; padding: .05rem .55rem; border-radius: 1rem; font-size: .8rem;
  font-weight: 600; color: var(--dim); background: #8882; }
.totals .chip { margin-left: .35rem; }
.passed { color: var(--green); background: #2da44e22; }
.weak { color: var(--amber); background: #e3a00833; }
.failed { color: #fff; background: #c62f26; }
article.card { padding: .8rem .9rem; }
.sides { display: flex; flex-wrap: wrap; gap: .75rem 1.25rem; }
.sides > div { flex: 1 1 30rem; min-width: 0; }
pre { margin: 0; font-size: .78rem; white-space: pre-wrap; overflow-wrap: anywhere; }
figure { flex: 0 1 26rem; margin: 0; }
img { display: block; width: 100%; border-radius: 4px; }
figcaption { color: var(--dim); font-size: .78rem; overflow-wrap: anywhere; }
summary { margin: .4rem 0; color: var(--dim); cursor: pointer; }
ul.card { padding: 0; list-style: none; }
li { padding: .4rem .9rem; overflow-wrap: anywhere; }
li + li { border-top: 1px solid var(--line); }
b { font-size: .8rem; }
"""
