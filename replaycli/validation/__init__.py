"""`validate` finds what is wrong with a buffer, and `repair` writes a mended copy. Both call `findings.run_checks`.

To follow one check, search for its name. `checks` says what it means, and one of these finds it:

    file_checks     the format and the checksums, in a pass of their own
    row_checks      masks of the faulty rows, and their mended flags, a block at a time
    episode_checks  time limits, duplicates and odd lengths, from the episodes as they will be once mended

The rows go through these steps, in bounded memory:

1. `baseline` estimates from a sample what is usual for the file, with `features` and `resets`.
2. Given that, a row's verdict depends only on the rows close to it. So `scan` can add up any ranges of rows apart.
3. `findings` puts the totals into words. It scans again without each check that the evidence does not prove, so that
   later checks never build on a guess.
4. `repair` streams the very verdicts that were counted, numbers the rows anew, and applies its own options.
"""
