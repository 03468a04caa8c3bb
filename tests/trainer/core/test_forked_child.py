"""A child that the cell forks ends as it would in a script."""


def test_it_exits_with_its_status_and_never_speaks_for_the_trainer(cells):
    run = cells.remote(
        """
        import os, sys
        statuses = []
        for ending in ["sys.exit(3)", "sys.exit()", "sys.exit('bye')", "1 / 0", "pass"]:
            if (child := os.fork()) == 0:
                exec(ending)
                break
            statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        """,
        workers=1,
    )
    assert cells["statuses"] == [3, 0, 1, 1, 0]
    assert "bye\nTraceback" in run.logs()
    assert "ZeroDivisionError: division by zero" in run.logs()
    assert "nbcluster/trainer" not in run.logs()
