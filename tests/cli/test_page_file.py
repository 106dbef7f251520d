"""--html replaces nothing but a report."""

import io
import os
import unittest
from contextlib import redirect_stderr
from pathlib import Path

from parameterized import parameterized

from optest.recording.exits import UsageError
from optest.recording.page_file import PageFile
from optest.report.html_page import page
from optest.report.table import Problem, Report
from tests.support.cases import Project
from tests.support.markers import slow

FIRST_RELEASE = """\
<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; \
style-src 'unsafe-inline'">
<title>optest: no failure</title>
"""


class TestPageFile(unittest.TestCase):
    def file(self, name, text):
        return Project(self, {name: text}).root / name

    def write(self, file):
        with redirect_stderr(io.StringIO()):
            return file.write("new")

    @parameterized.expand(
        [
            ("test_a.py", "import unittest"),
            ("__init__.py", ""),
            ("notes", "optest: 2 failures"),
            ("index.html", FIRST_RELEASE.replace("optest: no failure", "optest: a tutorial")),
            ("guide.md", f"A report begins:\n{FIRST_RELEASE}"),
        ]
    )
    def test_other_files_are_refused(self, name, text):
        path = self.file(name, text)
        with self.assertRaisesRegex(UsageError, name):
            PageFile(path)
        self.assertEqual(path.read_text(), text)

    @parameterized.expand(
        [
            ("empty", ""),
            ("first_release", FIRST_RELEASE),
            ("first_release_on_windows", FIRST_RELEASE.replace("\n", "\r\n")),
            ("no_test", page(Report())),
            ("stopped", page(Report(stopped="stopped by SIGTERM"))),
            ("failure", page(Report(problems={"a": Problem("a", "wrong", "")}))),
        ]
    )
    def test_a_report_is_replaced(self, _, text):
        path = self.file("page.html", text)
        self.assertTrue(self.write(PageFile(path)))
        self.assertEqual(path.read_text(), "new")

    @unittest.skipUnless(os.name == "posix", "needs links and devices")
    def test_a_link_counts_as_its_target(self):
        path = self.file("notes", "mine")
        path.with_name("page.html").symlink_to(path)
        self.assertRaises(UsageError, PageFile, path.with_name("page.html"))
        self.assertTrue(self.write(PageFile(Path(os.devnull))))

    def test_a_file_that_is_written_during_the_run_is_kept(self):
        path = self.file("page.html", "")
        file = PageFile(path)
        path.write_text("mine")
        self.assertFalse(self.write(file))
        self.assertEqual(path.read_text(), "mine")

    @slow
    def test_it_is_bad_usage_and_no_test_runs(self):
        project = Project(self, {"test_a.py": "print('imported')", "notes.txt": "mine"})
        code, output = project.python("-m", "optest", "run", "--html", "notes.txt")
        self.assertEqual((code, (project.root / "notes.txt").read_text()), (2, "mine"))
        self.assertIn("not an optest report", output)
        self.assertNotIn("imported", output)
