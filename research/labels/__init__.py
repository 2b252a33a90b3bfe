"""Labels: the only values that look ahead.

formulas  what a user writes
series    the values that a label's series has had
hours     when the market is open, and which days are sessions
horizons  from where a row stands to where its label starts and ends
labeller  rows wait here until their horizons have passed
"""
