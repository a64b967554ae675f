"""Teacher -> parity -> text -> start -> align -> select -> polish -> student and report. `pipeline` has the whole."""
