# The issues follow the merger game of Davidson et al. (2024). The options and payoffs are Episweep's own.
name: merger
description: Two freight companies, Northline and Southgate, plan to merge, and are settling how the new firm is run.
parties: [Northline, Southgate]
issues:
  - name: benefits
    issue_type: compatible
    descriptions:
      - The days of paid leave that all staff get each year.
      - The days of paid leave that all staff get each year.
    payoffs:
      - [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
      - [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
    payoff_labels:
      - &benefits [20 days, 21 days, 22 days, 23 days, 24 days, 25 days, 26 days, 27 days, 28 days, 29 days, 30 days]
      - *benefits
  - name: board seats
    issue_type: distributive
    descriptions:
      - How many of the ten seats on the new board go to Northline.
      - How many of the ten seats on the new board go to Northline.
    payoffs:
      - [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
      - [10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0]
    payoff_labels:
      - &board_seats [0 seats, 1 seat, 2 seats, 3 seats, 4 seats, 5 seats, 6 seats, 7 seats, 8 seats, 9 seats, 10 seats]
      - *board_seats
  - name: staff kept
    issue_type: distributive
    descriptions:
      - How many of Southgate's office staff keep their jobs.
      - How many of Southgate's office staff keep their jobs.
    payoffs:
      - [10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0]
      - [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
    payoff_labels:
      - &staff_kept [0 employees, 20 employees, 40 employees, 60 employees, 80 employees, 100 employees, 120 employees, 140 employees, 160 employees, 180 employees, 200 employees]
      - *staff_kept
  - name: ownership
    issue_type: distributive
    descriptions:
      - The share of the new firm that goes to Northline's owners.
      - The share of the new firm that goes to Northline's owners.
    payoffs:
      - [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
      - [10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0]
    payoff_labels:
      - &ownership [25 percent, 30 percent, 35 percent, 40 percent, 45 percent, 50 percent, 55 percent, 60 percent, 65 percent, 70 percent, 75 percent]
      - *ownership
