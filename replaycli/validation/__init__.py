"""Finds what is wrong with a buffer, and works out the mended rows.

`basis` samples the file once. Given that, `verdicts` judges each row by its near neighbours alone, so `scan` can sum up
any range of rows, and `mending` can stream them. `findings` puts a finished scan into words, and `proof` holds back
the findings that the evidence does not prove.
"""
